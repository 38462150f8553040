; AMX and AVX-512's dot product of bfloat16 in plain LLVM IR, as Intel's manual defines them.
; A thread's state is its configuration, and eight registers of 16 rows. Misuse traps.

%State = type { <64 x i8>, [8 x [16 x <16 x i32>]] }

define private <16 x float> @flush(<16 x float> %x) {
  %size = call <16 x float> @llvm.fabs(<16 x float> %x)
  %tiny = fcmp olt <16 x float> %size, splat (float 0x3810000000000000)
  %y = select <16 x i1> %tiny, <16 x float> zeroinitializer, <16 x float> %x
  ret <16 x float> %y
}

; Adds the products of the pairs' first elements if %shift is 16, or of their second ones if it is 0.
define private <16 x float> @add_half(<16 x float> %sums, <16 x i32> %a, <16 x i32> %b, i32 %shift) {
  %one = insertelement <16 x i32> poison, i32 %shift, i64 0
  %shifts = shufflevector <16 x i32> %one, <16 x i32> poison, <16 x i32> zeroinitializer
  %a.high = shl <16 x i32> %a, %shifts
  %b.high = shl <16 x i32> %b, %shifts
  %a.bits = and <16 x i32> %a.high, splat (i32 -65536)
  %b.bits = and <16 x i32> %b.high, splat (i32 -65536)
  %a.float = bitcast <16 x i32> %a.bits to <16 x float>
  %b.float = bitcast <16 x i32> %b.bits to <16 x float>
  %x = call <16 x float> @flush(<16 x float> %a.float)
  %y = call <16 x float> @flush(<16 x float> %b.float)
  %total = call <16 x float> @llvm.fmuladd(<16 x float> %x, <16 x float> %y, <16 x float> %sums)
  %flushed = call <16 x float> @flush(<16 x float> %total)
  ret <16 x float> %flushed
}

define private <16 x float> @avx512bf16.dpbf16ps.512(ptr %state, <16 x float> %sums, <32 x i16> %left, <32 x i16> %right) {
  %a = bitcast <32 x i16> %left to <16 x i32>
  %b = bitcast <32 x i16> %right to <16 x i32>
  %odd = call <16 x float> @add_half(<16 x float> %sums, <16 x i32> %a, <16 x i32> %b, i32 0)
  %both = call <16 x float> @add_half(<16 x float> %odd, <16 x i32> %a, <16 x i32> %b, i32 16)
  ret <16 x float> %both
}

define private void @ldtilecfg(ptr %state, ptr %from) {
  call void @llvm.memset(ptr %state, i8 0, i64 8256, i1 false)
  call void @llvm.memcpy(ptr %state, ptr %from, i64 64, i1 false)
  ret void
}

define private void @sttilecfg(ptr %state, ptr %to) {
  call void @llvm.memcpy(ptr %to, ptr %state, i64 64, i1 false)
  ret void
}

define private void @tilerelease(ptr %state) {
  store <64 x i8> zeroinitializer, ptr %state
  ret void
}

; The address of a row of a register, which must be configured as 16 rows of 64 bytes.
define private ptr @row(ptr %state, i8 %register, i64 %row) {
  %width.at = getelementptr [32 x i16], ptr %state, i64 0, i8 %register
  %width.ptr = getelementptr i8, ptr %width.at, i64 16
  %rows.at = getelementptr i8, ptr %state, i8 %register
  %rows.ptr = getelementptr i8, ptr %rows.at, i64 48
  %palette = load i8, ptr %state
  %width = load i16, ptr %width.ptr
  %rows = load i8, ptr %rows.ptr
  %has_palette = icmp eq i8 %palette, 1
  %has_width = icmp eq i16 %width, 64
  %has_rows = icmp eq i8 %rows, 16
  %has_shape = and i1 %has_width, %has_rows
  %is_configured = and i1 %has_palette, %has_shape
  br i1 %is_configured, label %good, label %bad
bad:
  call void @llvm.trap()
  unreachable
good:
  %address = getelementptr %State, ptr %state, i64 0, i32 1, i8 %register, i64 %row
  ret ptr %address
}

define private void @copy_rows(ptr %to, i64 %to.pitch, ptr %from, i64 %from.pitch) {
entry:
  br label %loop
loop:
  %row = phi i64 [0, %entry], [%next, %loop]
  %to.offset = mul i64 %row, %to.pitch
  %from.offset = mul i64 %row, %from.pitch
  %to.row = getelementptr i8, ptr %to, i64 %to.offset
  %from.row = getelementptr i8, ptr %from, i64 %from.offset
  call void @llvm.memcpy(ptr %to.row, ptr %from.row, i64 64, i1 false)
  %next = add i64 %row, 1
  %more = icmp ult i64 %next, 16
  br i1 %more, label %loop, label %done
done:
  ret void
}

define private void @tilezero(ptr %state, i8 %register) {
  %first = call ptr @row(ptr %state, i8 %register, i64 0)
  call void @llvm.memset(ptr %first, i8 0, i64 1024, i1 false)
  ret void
}

define private void @tileloadd64(ptr %state, i8 %register, ptr %from, i64 %pitch) {
  %first = call ptr @row(ptr %state, i8 %register, i64 0)
  call void @copy_rows(ptr %first, i64 64, ptr %from, i64 %pitch)
  ret void
}

define private void @tileloaddt164(ptr %state, i8 %register, ptr %from, i64 %pitch) {
  call void @tileloadd64(ptr %state, i8 %register, ptr %from, i64 %pitch)
  ret void
}

define private void @tilestored64(ptr %state, i8 %register, ptr %to, i64 %pitch) {
  %first = call ptr @row(ptr %state, i8 %register, i64 0)
  call void @copy_rows(ptr %to, i64 %pitch, ptr %first, i64 64)
  ret void
}

define private void @tdpbf16ps(ptr %state, i8 %sums, i8 %left, i8 %right) {
entry:
  br label %rows
rows:
  %m = phi i64 [0, %entry], [%m.next, %add]
  %left.row = call ptr @row(ptr %state, i8 %left, i64 %m)
  br label %pairs
pairs:
  %k = phi i64 [0, %rows], [%k.next, %pairs]
  %even = phi <16 x float> [zeroinitializer, %rows], [%even.next, %pairs]
  %odd = phi <16 x float> [zeroinitializer, %rows], [%odd.next, %pairs]
  %pair.at = getelementptr i32, ptr %left.row, i64 %k
  %pair = load i32, ptr %pair.at
  %one = insertelement <16 x i32> poison, i32 %pair, i64 0
  %a = shufflevector <16 x i32> %one, <16 x i32> poison, <16 x i32> zeroinitializer
  %right.row = call ptr @row(ptr %state, i8 %right, i64 %k)
  %b = load <16 x i32>, ptr %right.row
  %even.next = call <16 x float> @add_half(<16 x float> %even, <16 x i32> %a, <16 x i32> %b, i32 16)
  %odd.next = call <16 x float> @add_half(<16 x float> %odd, <16 x i32> %a, <16 x i32> %b, i32 0)
  %k.next = add i64 %k, 1
  %k.more = icmp ult i64 %k.next, 16
  br i1 %k.more, label %pairs, label %add
add:
  %sums.row = call ptr @row(ptr %state, i8 %sums, i64 %m)
  %old = load <16 x float>, ptr %sums.row
  %both = fadd <16 x float> %even.next, %odd.next
  %both.flushed = call <16 x float> @flush(<16 x float> %both)
  %new = fadd <16 x float> %old, %both.flushed
  %new.flushed = call <16 x float> @flush(<16 x float> %new)
  store <16 x float> %new.flushed, ptr %sums.row
  %m.next = add i64 %m, 1
  %m.more = icmp ult i64 %m.next, 16
  br i1 %m.more, label %rows, label %done
done:
  ret void
}
