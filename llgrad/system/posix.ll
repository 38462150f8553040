; The system's half of llvm/pool.ll, on POSIX threads.

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)

define internal i1 @start_thread(ptr %handle.at, ptr %function, ptr %argument) nounwind {
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr %function, ptr %argument)
  %started = icmp eq i32 %error, 0
  ret i1 %started
}

define internal void @initialize(ptr %mutex, ptr %condition) nounwind {
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

define internal void @lock(ptr %mutex) nounwind {
  call i32 @pthread_mutex_lock(ptr %mutex)
  ret void
}

define internal void @unlock(ptr %mutex) nounwind {
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

define internal void @sleep_on(ptr %condition, ptr %mutex) nounwind {
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  ret void
}

define internal void @notify(ptr %condition) nounwind {
  call i32 @pthread_cond_signal(ptr %condition)
  ret void
}

define internal void @yield_core() nounwind {
  call i32 @sched_yield()
  ret void
}

define internal i64 @nanoseconds() nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 $CLOCK, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr { i64, i64 }, ptr %time, i32 0, i32 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}
