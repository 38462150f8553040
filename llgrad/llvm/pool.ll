; The thread pool. pool.py fills in the names that start with a dollar sign.
;
; A launch cuts its tasks into chunks, and deals each thread a contiguous share of them. A thread
; takes its own share from the front, and then the others' shares from the back.
;
; A thread claims a chunk before it reads the job. A launch can't end while a claimed chunk is
; unreported, so what the thread then reads is that chunk's job, however late the thread woke.
; The caller therefore waits only for chunks that are running, and never for a thread.
;
; The job and the kernel's inputs reach a thread through its share: dealing releases them, and a
; claim acquires them. The outputs come back in the same way through the count of pending chunks.
;
; The operating system's file in llgrad/system is appended to this one. It defines @start_thread,
; @yield_core and @nanoseconds, and for a mutex and a condition variable @initialize, @lock,
; @unlock, @sleep_on and @notify.

; Zero-filled at first. Padding keeps what different threads write on different 128-byte lines.
%Pool = type {
  ptr,            ;  0 @try_launch
  i64,            ;  1 the number of threads, with the caller
  ptr,            ;  2 sched_getcpu, or null where threads can't be placed
  ptr,            ;  3 pthread_getaffinity_np
  ptr,            ;  4 pthread_setaffinity_np
  [11 x i64],
  i64,            ;  6 whether a caller has the pool
  i64,            ;  7 workers started
  [14 x i64],
  %Job,           ;  9
  [8 x i64],
  i64,            ; 11 chunks not yet reported as done
  [15 x i64],
  [0 x %Thread]   ; 13 the caller, then the workers
}

%Job = type {
  ptr,            ; 0 the kernel
  ptr,            ; 1 its arguments
  i64,            ; 2 tasks
  i64,            ; 3 tasks in a chunk
  ptr,            ; 4 the workers' scratch
  i64,            ; 5 the distance from one worker's scratch to the next
  i64,            ; 6 threads that have a share
  i64             ; 7 the core of the last caller to wake a worker
}

%Thread = type {
  i64,            ; 0 its share: the first chunk in the low half, the end in the high half
  [15 x i64],
  i64,            ; 2 whether it is asleep; changed only under the mutex
  ptr,            ; 3 the pool
  i64,            ; 4 its index
  ptr,            ; 5 its handle
  i64,            ; 6 whether it must restore its affinity
  [11 x i64],
  [16 x i64],     ; 8 a mutex
  [16 x i64],     ; 9 a condition variable
  [16 x i64]      ; 10 the cpu_set_t to restore
}

; Runs all the tasks and returns true, or returns false at once if another caller has the pool.
; If the wait for the workers is long, %idle is called on %args now and then, unless it is null.
define i1 @try_launch(ptr %pool, ptr %kernel, ptr %args, i64 %tasks,
                      ptr %scratch, ptr %shared, i64 %stride, ptr %idle) nounwind {
entry:
  %busy.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %busy = atomicrmw xchg ptr %busy.at, i64 1 acquire
  %refused = icmp ne i64 %busy, 0
  br i1 %refused, label %refuse, label %publish

publish:
  %threads.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %threads = load i64, ptr %threads.at
  %most_chunks = mul i64 %threads, $CHUNKS_PER_THREAD
  %last_task = sub i64 %tasks, 1
  %grain.less = udiv i64 %last_task, %most_chunks
  %grain = add i64 %grain.less, 1
  %last_chunk = udiv i64 %last_task, %grain
  %chunks = add i64 %last_chunk, 1
  %wanted = call i64 @llvm.umin.i64(i64 %threads, i64 %chunks)
  %team = call i64 @start_workers(ptr %pool, i64 %wanted)
  %job = getelementptr %Pool, ptr %pool, i32 0, i32 9
  store ptr %kernel, ptr %job
  %args.at = getelementptr %Job, ptr %job, i32 0, i32 1
  store ptr %args, ptr %args.at
  %tasks.at = getelementptr %Job, ptr %job, i32 0, i32 2
  store i64 %tasks, ptr %tasks.at
  %grain.at = getelementptr %Job, ptr %job, i32 0, i32 3
  store i64 %grain, ptr %grain.at
  %shared.at = getelementptr %Job, ptr %job, i32 0, i32 4
  store ptr %shared, ptr %shared.at
  %stride.at = getelementptr %Job, ptr %job, i32 0, i32 5
  store i64 %stride, ptr %stride.at
  %team.at = getelementptr %Job, ptr %job, i32 0, i32 6
  store atomic i64 %team, ptr %team.at release, align 8
  %pending.at = getelementptr %Pool, ptr %pool, i32 0, i32 11
  store atomic i64 %chunks, ptr %pending.at monotonic, align 8
  br label %deal

deal:
  %index = phi i64 [ 0, %publish ], [ %index.next, %deal ]
  %first = phi i64 [ 0, %publish ], [ %end, %deal ]
  %index.next = add i64 %index, 1
  %end.scaled = mul i64 %index.next, %chunks
  %end = udiv i64 %end.scaled, %team
  %end.high = shl i64 %end, 32
  %share = or i64 %end.high, %first
  %share.at = getelementptr %Pool, ptr %pool, i32 0, i32 13, i64 %index
  store atomic i64 %share, ptr %share.at release, align 8
  %dealt = icmp eq i64 %index.next, %team
  br i1 %dealt, label %join, label %deal

join:
  ; A worker marks itself asleep and then reads its share. One of us sees the other's write.
  fence seq_cst
  call void @work(ptr %pool, i64 0, ptr %scratch)
  br label %wait

wait:
  %spins = phi i64 [ 0, %join ], [ %spins.next, %keep_waiting ], [ 0, %be_idle ]
  %pending = load atomic i64, ptr %pending.at acquire, align 8
  %done = icmp eq i64 %pending, 0
  br i1 %done, label %finish, label %keep_waiting

keep_waiting:
  %spins.next = add i64 %spins, 1
  call i1 @relax(i64 %spins.next)
  %is_long = icmp eq i64 %spins.next, $SPINS_PER_IDLE
  %has_idle = icmp ne ptr %idle, null
  %is_due = and i1 %is_long, %has_idle
  br i1 %is_due, label %be_idle, label %wait

be_idle:
  call void %idle(ptr %args)
  br label %wait

finish:
  store atomic i64 0, ptr %busy.at release, align 8
  ret i1 true

refuse:
  ret i1 false
}

; Starts workers until there are %wanted threads, and returns how many of those exist.
define internal i64 @start_workers(ptr %pool, i64 %wanted) nounwind {
entry:
  %started.at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  br label %next

next:
  %started = load i64, ptr %started.at
  %index = add i64 %started, 1
  %enough = icmp uge i64 %index, %wanted
  br i1 %enough, label %exit, label %start

start:
  %thread = getelementptr %Pool, ptr %pool, i32 0, i32 13, i64 %index
  ; It starts asleep, so that its first wake-up places it like any other.
  %asleep.at = getelementptr %Thread, ptr %thread, i32 0, i32 2
  store i64 1, ptr %asleep.at
  %pool.at = getelementptr %Thread, ptr %thread, i32 0, i32 3
  store ptr %pool, ptr %pool.at
  %index.at = getelementptr %Thread, ptr %thread, i32 0, i32 4
  store i64 %index, ptr %index.at
  %mutex = getelementptr %Thread, ptr %thread, i32 0, i32 8
  %condition = getelementptr %Thread, ptr %thread, i32 0, i32 9
  call void @initialize(ptr %mutex, ptr %condition)
  %handle.at = getelementptr %Thread, ptr %thread, i32 0, i32 5
  %has_started = call i1 @start_thread(ptr %handle.at, ptr @worker, ptr %thread)
  br i1 %has_started, label %count, label %exit

count:
  store i64 %index, ptr %started.at
  br label %next

exit:
  %team = call i64 @llvm.umin.i64(i64 %index, i64 %wanted)
  ret i64 %team
}

; A worker's life: sleep until woken, then work and spin until no share has come for a while.
define internal ptr @worker(ptr %thread) nounwind {
entry:
  %asleep.at = getelementptr %Thread, ptr %thread, i32 0, i32 2
  %pool.at = getelementptr %Thread, ptr %thread, i32 0, i32 3
  %pool = load ptr, ptr %pool.at
  %index.at = getelementptr %Thread, ptr %thread, i32 0, i32 4
  %index = load i64, ptr %index.at
  %mutex = getelementptr %Thread, ptr %thread, i32 0, i32 8
  %condition = getelementptr %Thread, ptr %thread, i32 0, i32 9
  call void @lock(ptr %mutex)
  br label %check_woken

check_woken:
  %asleep = load atomic i64, ptr %asleep.at monotonic, align 8
  %woken = icmp eq i64 %asleep, 0
  br i1 %woken, label %get_up, label %sleep

sleep:
  call void @sleep_on(ptr %condition, ptr %mutex)
  br label %check_woken

get_up:
  call void @unlock(ptr %mutex)
  call void @restore_affinity(ptr %pool, ptr %thread)
  br label %run

run:
  call void @work(ptr %pool, i64 %index, ptr null)
  %idle_since = call i64 @nanoseconds()
  br label %spin

spin:
  %spins = phi i64 [ 0, %run ], [ %spins.next, %keep_spinning ], [ %spins.next, %check_time ]
  %dealt = call i1 @has_chunks(ptr %thread)
  br i1 %dealt, label %run, label %keep_spinning

keep_spinning:
  %spins.next = add i64 %spins, 1
  %yielded = call i1 @relax(i64 %spins.next)
  br i1 %yielded, label %check_time, label %spin

check_time:
  %now = call i64 @nanoseconds()
  %idle = sub i64 %now, %idle_since
  %tired = icmp ugt i64 %idle, $SPIN_NANOSECONDS
  br i1 %tired, label %lie_down, label %spin

lie_down:
  call void @lock(ptr %mutex)
  store atomic i64 1, ptr %asleep.at monotonic, align 8
  fence seq_cst
  %just_dealt = call i1 @has_chunks(ptr %thread)
  br i1 %just_dealt, label %stay_up, label %check_woken

stay_up:
  store atomic i64 0, ptr %asleep.at monotonic, align 8
  br label %get_up
}

; Thread %self wakes its helpers, and then empties every share, starting with its own.
define internal void @work(ptr %pool, i64 %self, ptr %caller_scratch) nounwind {
entry:
  ; A late worker may read another launch's team. Those threads exist too, so no harm is done.
  %team.at = getelementptr %Pool, ptr %pool, i32 0, i32 9, i32 6
  %team = load atomic i64, ptr %team.at acquire, align 8
  %pending.at = getelementptr %Pool, ptr %pool, i32 0, i32 11
  %helpers.before = mul i64 %self, $WAKE_FAN_OUT
  %helpers.end = add i64 %helpers.before, $WAKE_FAN_OUT
  br label %next_helper

next_helper:
  %previous = phi i64 [ %helpers.before, %entry ], [ %helper, %wake_helper ]
  %helper = add i64 %previous, 1
  %mine = icmp ule i64 %helper, %helpers.end
  %needed = icmp ult i64 %helper, %team
  %wanted = and i1 %mine, %needed
  br i1 %wanted, label %wake_helper, label %next_share

wake_helper:
  call void @wake(ptr %pool, i64 %self, i64 %helper)
  br label %next_helper

next_share:
  %visited = phi i64 [ 0, %next_helper ], [ %visited.next, %advance ]
  %owner = phi i64 [ %self, %next_helper ], [ %owner.next, %advance ]
  %done = call i64 @empty_share(ptr %pool, i64 %self, i64 %owner, ptr %caller_scratch)
  %nothing = icmp eq i64 %done, 0
  br i1 %nothing, label %advance, label %report

report:
  %pending = atomicrmw sub ptr %pending.at, i64 %done release
  %was_last = icmp eq i64 %pending, %done
  br i1 %was_last, label %exit, label %advance

advance:
  %visited.next = add i64 %visited, 1
  %neighbour = add i64 %owner, 1
  %in_team = icmp ult i64 %neighbour, %team
  %owner.next = select i1 %in_team, i64 %neighbour, i64 0
  %more = icmp ult i64 %visited.next, %team
  br i1 %more, label %next_share, label %exit

exit:
  ret void
}

; Thread %self runs chunks from %owner's share until none is left, and returns how many it ran.
define internal i64 @empty_share(ptr %pool, i64 %self, i64 %owner, ptr %caller_scratch) nounwind {
entry:
  %share.at = getelementptr %Pool, ptr %pool, i32 0, i32 13, i64 %owner
  %job = getelementptr %Pool, ptr %pool, i32 0, i32 9
  %own = icmp eq i64 %self, %owner
  %step = select i1 %own, i64 1, i64 -4294967296  ; raise the low half, or lower the high half
  br label %look

look:
  %done = phi i64 [ 0, %entry ], [ %done, %claim ], [ %done.next, %run ]
  ; The chunks that have run here are still unreported, so the next belongs to the same launch.
  %ended = phi i64 [ 0, %entry ], [ %ended, %claim ], [ %stop, %run ]
  %share = load atomic i64, ptr %share.at monotonic, align 8
  %first = and i64 %share, 4294967295
  %end = lshr i64 %share, 32
  %empty = icmp eq i64 %first, %end
  br i1 %empty, label %exit, label %claim

claim:
  %rest = add i64 %share, %step
  %outcome = cmpxchg ptr %share.at, i64 %share, i64 %rest acquire monotonic
  %claimed = extractvalue { i64, i1 } %outcome, 1
  br i1 %claimed, label %run, label %look

run:
  %last = sub i64 %end, 1
  %chunk = select i1 %own, i64 %first, i64 %last
  %kernel = load ptr, ptr %job
  %args.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %args = load ptr, ptr %args.at
  %tasks.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %tasks = load i64, ptr %tasks.at
  %grain.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %grain = load i64, ptr %grain.at
  %shared.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %shared = load ptr, ptr %shared.at
  %stride.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %stride = load i64, ptr %stride.at
  %workers_before = sub i64 %self, 1
  %offset = mul i64 %workers_before, %stride
  %worker_scratch = getelementptr i8, ptr %shared, i64 %offset
  %is_caller = icmp eq i64 %self, 0
  %scratch = select i1 %is_caller, ptr %caller_scratch, ptr %worker_scratch
  %begin = mul i64 %chunk, %grain
  %full = add i64 %begin, %grain
  %stop = call i64 @llvm.umin.i64(i64 %full, i64 %tasks)
  $CODE_BARRIER
  call void %kernel(ptr %args, i64 %begin, i64 %stop, ptr %scratch, i64 %ended)
  %done.next = add i64 %done, 1
  br label %look

exit:
  ret i64 %done
}

define internal i1 @has_chunks(ptr %thread) nounwind {
  %share = load atomic i64, ptr %thread acquire, align 8
  %first = and i64 %share, 4294967295
  %end = lshr i64 %share, 32
  %any = icmp ne i64 %first, %end
  ret i1 %any
}

; Thread %self wakes worker %index, if that is asleep.
define internal void @wake(ptr %pool, i64 %self, i64 %index) nounwind {
entry:
  %thread = getelementptr %Pool, ptr %pool, i32 0, i32 13, i64 %index
  %asleep.at = getelementptr %Thread, ptr %thread, i32 0, i32 2
  %seems_asleep = load atomic i64, ptr %asleep.at monotonic, align 8
  %seems_awake = icmp eq i64 %seems_asleep, 0
  br i1 %seems_awake, label %exit, label %lock

lock:
  %mutex = getelementptr %Thread, ptr %thread, i32 0, i32 8
  call void @lock(ptr %mutex)
  %asleep = load atomic i64, ptr %asleep.at monotonic, align 8
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %unlock, label %rouse

rouse:
  call void @steer_away(ptr %pool, i64 %self, ptr %thread)
  store atomic i64 0, ptr %asleep.at monotonic, align 8
  br label %unlock

unlock:
  call void @unlock(ptr %mutex)
  %condition = getelementptr %Thread, ptr %thread, i32 0, i32 9
  call void @notify(ptr %condition)
  br label %exit

exit:
  ret void
}

; Linux often queues a woken thread behind its waker, above all in a virtual machine, and takes
; milliseconds to move it. So until the sleeper is up, bar it from the waker's and caller's cores.
define internal void @steer_away(ptr %pool, i64 %self, ptr %thread) nounwind {
entry:
  %narrowed = alloca [16 x i64]
  %get_core.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %get_core = load ptr, ptr %get_core.at
  %unsupported = icmp eq ptr %get_core, null
  br i1 %unsupported, label %exit, label %save

save:
  %handle.at = getelementptr %Thread, ptr %thread, i32 0, i32 5
  %handle = load ptr, ptr %handle.at
  %saved = getelementptr %Thread, ptr %thread, i32 0, i32 10
  %get_affinity.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %get_affinity = load ptr, ptr %get_affinity.at
  %error = call i32 %get_affinity(ptr %handle, i64 128, ptr %saved)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %exit, label %narrow

narrow:
  %core.narrow = call i32 %get_core()
  %core = zext i32 %core.narrow to i64
  %caller_core.at = getelementptr %Pool, ptr %pool, i32 0, i32 9, i32 7
  %recorded = load atomic i64, ptr %caller_core.at monotonic, align 8
  %is_caller = icmp eq i64 %self, 0
  %caller_core = select i1 %is_caller, i64 %core, i64 %recorded
  store atomic i64 %caller_core, ptr %caller_core.at monotonic, align 8
  call void @llvm.memcpy.p0.p0.i64(ptr %narrowed, ptr %saved, i64 128, i1 false)
  call void @remove_core(ptr %narrowed, i64 %core)
  call void @remove_core(ptr %narrowed, i64 %caller_core)
  ; If no core is left, this fails and changes nothing.
  %set_affinity.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %set_affinity = load ptr, ptr %set_affinity.at
  call i32 %set_affinity(ptr %handle, i64 128, ptr %narrowed)
  %steered.at = getelementptr %Thread, ptr %thread, i32 0, i32 6
  store i64 1, ptr %steered.at
  br label %exit

exit:
  ret void
}

define internal void @remove_core(ptr %set, i64 %core) nounwind {
  %word.unbounded = lshr i64 %core, 6
  %word = and i64 %word.unbounded, 15
  %word.at = getelementptr i64, ptr %set, i64 %word
  %position = and i64 %core, 63
  %bit = shl i64 1, %position
  %others = xor i64 %bit, -1
  %before = load i64, ptr %word.at
  %after = and i64 %before, %others
  store i64 %after, ptr %word.at
  ret void
}

define internal void @restore_affinity(ptr %pool, ptr %thread) nounwind {
entry:
  %steered.at = getelementptr %Thread, ptr %thread, i32 0, i32 6
  %steered = load i64, ptr %steered.at
  %untouched = icmp eq i64 %steered, 0
  br i1 %untouched, label %exit, label %restore

restore:
  store i64 0, ptr %steered.at
  %handle.at = getelementptr %Thread, ptr %thread, i32 0, i32 5
  %handle = load ptr, ptr %handle.at
  %saved = getelementptr %Thread, ptr %thread, i32 0, i32 10
  %set_affinity.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %set_affinity = load ptr, ptr %set_affinity.at
  call i32 %set_affinity(ptr %handle, i64 128, ptr %saved)
  br label %exit

exit:
  ret void
}

; One turn of a busy wait. Now and then it offers the core to another thread, which may be the
; one that we wait for, and returns true.
define internal i1 @relax(i64 %spins) nounwind {
entry:
  $SPIN_HINT
  %phase = urem i64 %spins, $SPINS_PER_YIELD
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %exit

yield:
  call void @yield_core()
  br label %exit

exit:
  ret i1 %due
}
