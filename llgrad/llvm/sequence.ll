; Runs the steps of a sequence in order. pool.py builds the table and the call.

; A word stands for frame[slot] + offset.
%Word = type { i64, i64 }

; The table holds the number of steps, then the steps.
%Step = type {
  ptr,          ; 0 the kernel, or null for a check
  %Word,        ; 1 the number of tasks, or the address of the check's flag
  i64,          ; 2 the number of arguments
  [0 x %Word]   ; 3 the arguments
}

%Call = type {
  ptr,          ; 0 the table
  ptr,          ; 1 the pool, which starts with a pointer to its launch function, or null
  ptr,          ; 2 the caller's scratch
  ptr,          ; 3 the workers' scratch
  i64,          ; 4 the distance from one worker's scratch to the next
  [0 x i64]     ; 5 the frame
}

; Returns -1, or the index of the check that failed.
define i32 @run_sequence(ptr %call) nounwind {
entry:
  %args = alloca [$MAX_ARGUMENTS x i64], align 64
  %table = load ptr, ptr %call
  %pool.at = getelementptr %Call, ptr %call, i32 0, i32 1
  %pool = load ptr, ptr %pool.at
  %scratch.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %scratch = load ptr, ptr %scratch.at
  %frame = getelementptr %Call, ptr %call, i32 0, i32 5
  %steps = load i64, ptr %table
  %first = getelementptr i64, ptr %table, i64 1
  br label %next_step

next_step:
  %index = phi i64 [ 0, %entry ], [ %index.next, %step_done ]
  %step = phi ptr [ %first, %entry ], [ %word, %step_done ]
  %finished = icmp eq i64 %index, %steps
  br i1 %finished, label %succeed, label %decode

decode:
  %kernel = load ptr, ptr %step
  %operand.slot.at = getelementptr %Step, ptr %step, i32 0, i32 1, i32 0
  %operand.slot = load i64, ptr %operand.slot.at
  %operand.offset.at = getelementptr %Step, ptr %step, i32 0, i32 1, i32 1
  %operand.offset = load i64, ptr %operand.offset.at
  %operand.base.at = getelementptr i64, ptr %frame, i64 %operand.slot
  %operand.base = load i64, ptr %operand.base.at
  %operand = add i64 %operand.base, %operand.offset
  %count.at = getelementptr %Step, ptr %step, i32 0, i32 2
  %count = load i64, ptr %count.at
  br label %next_argument

next_argument:
  %position = phi i64 [ 0, %decode ], [ %position.next, %argument ]
  %word = getelementptr %Step, ptr %step, i32 0, i32 3, i64 %position
  %filled = icmp eq i64 %position, %count
  br i1 %filled, label %dispatch, label %argument

argument:
  %slot = load i64, ptr %word
  %offset.at = getelementptr %Word, ptr %word, i32 0, i32 1
  %offset = load i64, ptr %offset.at
  %base.at = getelementptr i64, ptr %frame, i64 %slot
  %base = load i64, ptr %base.at
  %value = add i64 %base, %offset
  %value.at = getelementptr i64, ptr %args, i64 %position
  store i64 %value, ptr %value.at
  %position.next = add i64 %position, 1
  br label %next_argument

dispatch:
  %is_check = icmp eq ptr %kernel, null
  br i1 %is_check, label %check, label %launch

check:
  %flag.at = inttoptr i64 %operand to ptr
  %flag = load i8, ptr %flag.at
  %failed = icmp eq i8 %flag, 0
  br i1 %failed, label %fail, label %step_done

launch:
  %several = icmp sgt i64 %operand, 1
  %has_pool = icmp ne ptr %pool, null
  %parallel = and i1 %several, %has_pool
  br i1 %parallel, label %on_pool, label %not_on_pool

on_pool:
  %shared.at = getelementptr %Call, ptr %call, i32 0, i32 3
  %shared = load ptr, ptr %shared.at
  %stride.at = getelementptr %Call, ptr %call, i32 0, i32 4
  %stride = load i64, ptr %stride.at
  %try_launch = load ptr, ptr %pool
  %ran = call i1 %try_launch(ptr %pool, ptr %kernel, ptr %args, i64 %operand,
                             ptr %scratch, ptr %shared, i64 %stride, ptr null)
  br i1 %ran, label %step_done, label %on_caller

not_on_pool:
  %any = icmp sgt i64 %operand, 0
  br i1 %any, label %on_caller, label %step_done

on_caller:
  call void %kernel(ptr %args, i64 0, i64 %operand, ptr %scratch, i64 0)
  br label %step_done

step_done:
  %index.next = add i64 %index, 1
  br label %next_step

fail:
  %result = trunc i64 %index to i32
  ret i32 %result

succeed:
  ret i32 -1
}
