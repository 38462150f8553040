; Windows grows a stack a page at a time, so a function with a larger frame first calls __chkstk to
; touch each page. Microsoft's libraries have it and MinGW's don't, so an export carries its own.
;
; It gets the frame's bytes in RAX, as this calling convention does, and must keep every register.

@llvm.compiler.used = appending global [1 x ptr] [ptr @__chkstk], section "llvm.metadata"

define internal x86_regcallcc i64 @__chkstk(i64 %bytes) nounwind "no_caller_saved_registers" {
entry:
  %top = call ptr @llvm.addressofreturnaddress.p0()
  br label %touch

touch:
  %touched = phi i64 [ 0, %entry ], [ %depth, %touch ]
  %next = add i64 %touched, 4096
  %depth = call i64 @llvm.umin.i64(i64 %next, i64 %bytes)
  %offset = sub i64 0, %depth
  %page = getelementptr i8, ptr %top, i64 %offset
  load volatile i8, ptr %page
  %more = icmp ult i64 %depth, %bytes
  br i1 %more, label %touch, label %exit

exit:
  ret i64 %bytes
}
