; The system's half of llvm/pool.ll, on Windows. A mutex is a slim reader/writer lock.

declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare void @InitializeSRWLock(ptr)
declare void @AcquireSRWLockExclusive(ptr)
declare void @ReleaseSRWLockExclusive(ptr)
declare void @InitializeConditionVariable(ptr)
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare void @WakeConditionVariable(ptr)
declare i32 @SwitchToThread()
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)

define internal i1 @start_thread(ptr %handle.at, ptr %function, ptr %argument) nounwind {
  %handle = call ptr @CreateThread(ptr null, i64 0, ptr %function, ptr %argument, i32 0, ptr null)
  store ptr %handle, ptr %handle.at
  %started = icmp ne ptr %handle, null
  ret i1 %started
}

define internal void @initialize(ptr %mutex, ptr %condition) nounwind {
  call void @InitializeSRWLock(ptr %mutex)
  call void @InitializeConditionVariable(ptr %condition)
  ret void
}

define internal void @lock(ptr %mutex) nounwind {
  call void @AcquireSRWLockExclusive(ptr %mutex)
  ret void
}

define internal void @unlock(ptr %mutex) nounwind {
  call void @ReleaseSRWLockExclusive(ptr %mutex)
  ret void
}

define internal void @sleep_on(ptr %condition, ptr %mutex) nounwind {
  call i32 @SleepConditionVariableSRW(ptr %condition, ptr %mutex, i32 -1, i32 0)  ; no time limit
  ret void
}

define internal void @notify(ptr %condition) nounwind {
  call void @WakeConditionVariable(ptr %condition)
  ret void
}

define internal void @yield_core() nounwind {
  call i32 @SwitchToThread()
  ret void
}

; In doubles, since the ticks times a billion would overflow an integer within the hour.
define internal i64 @nanoseconds() nounwind {
  %ticks.at = alloca i64
  %rate.at = alloca i64
  call i32 @QueryPerformanceCounter(ptr %ticks.at)
  call i32 @QueryPerformanceFrequency(ptr %rate.at)
  %ticks = load i64, ptr %ticks.at
  %rate = load i64, ptr %rate.at
  %ticks.real = sitofp i64 %ticks to double
  %rate.real = sitofp i64 %rate to double
  %seconds = fdiv double %ticks.real, %rate.real
  %total.real = fmul double %seconds, 1.0e9
  %total = fptosi double %total.real to i64
  ret i64 %total
}
