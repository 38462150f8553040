; A Python function that checks some ndarrays, makes others, and runs a sequence on them.
; entry.py builds its table. It takes a list of ndarrays and a list of floats, and gives a list of
; the new ndarrays, or None if an array doesn't fit or a check has failed.

; NumPy's ndarray, as far as its flags.
%Array = type {
  [$HEADER_GAP x i8],
  ptr,  ; 1 the type
  ptr,  ; 2 the data
  i32,  ; 3 the number of axes
  ptr,  ; 4 the shape
  ptr,  ; 5 the strides
  ptr,  ; 6 the base
  ptr,  ; 7 the dtype
  i32   ; 8 the flags
}

; Something whose address or value goes in a word of the call. A list of them ends with kind 0.
%Item = type {
  i64,  ; 0 the kind: 1 an argument, 2 a result, 3 a temporary, 4 a double, 5 a float
  i64,  ; 1 the word
  i64,  ; 2 its place in its list
  i64,  ; 3 what to add to the address
  ptr,  ; 4 the dtype
  i64,  ; 5 the number of axes
  ptr,  ; 6 the shape
  ptr   ; 7 the strides
}

%Table = type {
  ptr, ptr, i64,  ; 0 the items; 1, 2 the call as sequence.ll takes it, and its length in words
  i64, i64,       ; 3 the number of results; 4 the bytes of all temporaries
  i64,            ; 5 whether to release the GIL
  ptr, ptr,       ; 6 ndarray; 7 None
  [0 x ptr]       ; 8 the functions, in the order of FUNCTIONS in entry.py
}

declare i32 @memcmp(ptr, ptr, i64)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @malloc(i64)
declare void @free(ptr)

define internal ptr @function(ptr %table, i64 %number) nounwind {
  %at = getelementptr %Table, ptr %table, i32 0, i32 8, i64 %number
  %address = load ptr, ptr %at
  ret ptr %address
}

define internal i1 @fits(ptr %array, %Item %item, ptr %ndarray) nounwind {
entry:
  %type.at = getelementptr %Array, ptr %array, i32 0, i32 1
  %type = load ptr, ptr %type.at
  %is_ndarray = icmp eq ptr %type, %ndarray
  br i1 %is_ndarray, label %header, label %no

header:
  %fields = load %Array, ptr %array
  %axes.narrow = extractvalue %Array %fields, 3
  %axes = zext i32 %axes.narrow to i64
  %dtype = extractvalue %Array %fields, 7
  %flags = extractvalue %Array %fields, 8
  %axes.wanted = extractvalue %Item %item, 5
  %dtype.wanted = extractvalue %Item %item, 4
  %same_axes = icmp eq i64 %axes, %axes.wanted
  %same_dtype = icmp eq ptr %dtype, %dtype.wanted
  %aligned.bit = and i32 %flags, 256
  %aligned = icmp ne i32 %aligned.bit, 0
  %alike = and i1 %same_axes, %same_dtype
  %usable = and i1 %alike, %aligned
  br i1 %usable, label %layout, label %no

layout:
  %bytes = mul i64 %axes, 8
  %shape = extractvalue %Array %fields, 4
  %shape.wanted = extractvalue %Item %item, 6
  %strides = extractvalue %Array %fields, 5
  %strides.wanted = extractvalue %Item %item, 7
  %shape.order = call i32 @memcmp(ptr %shape, ptr %shape.wanted, i64 %bytes)
  %strides.order = call i32 @memcmp(ptr %strides, ptr %strides.wanted, i64 %bytes)
  %difference = or i32 %shape.order, %strides.order
  %same = icmp eq i32 %difference, 0
  ret i1 %same

no:
  ret i1 false
}

; `self` is a bytes object that holds the table.
define ptr @call_on_arrays(ptr %self, ptr %args, i64 %count) nounwind {
entry:
  %call = alloca [$MAX_WORDS x i64]
  %table = getelementptr i8, ptr %self, i64 $BYTES_HEADER
  %settings = load %Table, ptr %table
  %items = extractvalue %Table %settings, 0
  %model = extractvalue %Table %settings, 1
  %words = extractvalue %Table %settings, 2
  %result_count = extractvalue %Table %settings, 3
  %temporary_bytes = extractvalue %Table %settings, 4
  %releases = extractvalue %Table %settings, 5
  %ndarray = extractvalue %Table %settings, 6
  %none = extractvalue %Table %settings, 7
  %get_item = call ptr @function(ptr %table, i64 $PyList_GetItem)
  %increase = call ptr @function(ptr %table, i64 $Py_IncRef)
  %arrays = load ptr, ptr %args
  %floats.at = getelementptr ptr, ptr %args, i64 1
  %floats = load ptr, ptr %floats.at
  %call_bytes = mul i64 %words, 8
  call ptr @memcpy(ptr %call, ptr %model, i64 %call_bytes)
  %padded_bytes = add i64 %temporary_bytes, $ALIGNMENT
  %memory = call ptr @malloc(i64 %padded_bytes)
  %memory.address = ptrtoint ptr %memory to i64
  %memory.above = add i64 %memory.address, $ALIGNMENT
  %temporaries = and i64 %memory.above, -$ALIGNMENT
  %new_list = call ptr @function(ptr %table, i64 $PyList_New)
  %results = call ptr %new_list(i64 %result_count)
  %no_memory = icmp eq ptr %memory, null
  %no_list = icmp eq ptr %results, null
  br i1 %no_list, label %raise, label %check_memory

check_memory:
  br i1 %no_memory, label %decline, label %next_item

next_item:
  %item.at = phi ptr [ %items, %check_memory ], [ %item.next, %fill ]
  %item = load %Item, ptr %item.at
  %kind = extractvalue %Item %item, 0
  %place = extractvalue %Item %item, 2
  switch i64 %kind, label %number [ i64 0, label %run
                                    i64 1, label %argument
                                    i64 2, label %result
                                    i64 3, label %fill ]

argument:
  %given = call ptr %get_item(ptr %arrays, i64 %place)
  %does_fit = call i1 @fits(ptr %given, %Item %item, ptr %ndarray)
  br i1 %does_fit, label %data, label %decline

result:
  %dtype = extractvalue %Item %item, 4
  %axes = extractvalue %Item %item, 5
  %axes.narrow = trunc i64 %axes to i32
  %shape = extractvalue %Item %item, 6
  %strides = extractvalue %Item %item, 7
  call void %increase(ptr %dtype)  ; the new array takes this reference
  %new_array = call ptr @function(ptr %table, i64 $PyArray_NewFromDescr)
  %made = call ptr %new_array(ptr %ndarray, ptr %dtype, i32 %axes.narrow, ptr %shape,
                              ptr %strides, ptr null, i32 0, ptr null)
  %no_array = icmp eq ptr %made, null
  br i1 %no_array, label %raise, label %keep

keep:
  %set_item = call ptr @function(ptr %table, i64 $PyList_SetItem)
  call i32 %set_item(ptr %results, i64 %place, ptr %made)
  br label %data

data:
  %array = phi ptr [ %given, %argument ], [ %made, %keep ]
  %address.at = getelementptr %Array, ptr %array, i32 0, i32 2
  %address = load i64, ptr %address.at
  br label %fill

number:
  %object = call ptr %get_item(ptr %floats, i64 %place)
  %as_double = call ptr @function(ptr %table, i64 $PyFloat_AsDouble)
  %double = call double %as_double(ptr %object)
  %double.bits = bitcast double %double to i64
  %float = fptrunc double %double to float
  %float.narrow = bitcast float %float to i32
  %float.bits = zext i32 %float.narrow to i64
  %is_double = icmp eq i64 %kind, 4
  %bits = select i1 %is_double, i64 %double.bits, i64 %float.bits
  br label %fill

fill:
  %base = phi i64 [ %temporaries, %next_item ], [ %address, %data ], [ %bits, %number ]
  %offset = extractvalue %Item %item, 3
  %value = add i64 %base, %offset
  %word = extractvalue %Item %item, 1
  %word.at = getelementptr i64, ptr %call, i64 %word
  store i64 %value, ptr %word.at
  %item.next = getelementptr %Item, ptr %item.at, i64 1
  br label %next_item

run:
  %run_sequence = call ptr @function(ptr %table, i64 $run_sequence)
  %is_brief = icmp eq i64 %releases, 0
  br i1 %is_brief, label %with_gil, label %without_gil

with_gil:
  %status.held = call i32 %run_sequence(ptr %call)
  br label %ran

without_gil:
  %release = call ptr @function(ptr %table, i64 $PyEval_SaveThread)
  %thread = call ptr %release()
  %status.released = call i32 %run_sequence(ptr %call)
  %acquire = call ptr @function(ptr %table, i64 $PyEval_RestoreThread)
  call void %acquire(ptr %thread)
  br label %ran

ran:
  %status = phi i32 [ %status.held, %with_gil ], [ %status.released, %without_gil ]
  %succeeded = icmp slt i32 %status, 0
  br i1 %succeeded, label %finish, label %decline

decline:
  call void %increase(ptr %none)
  br label %drop_results

raise:
  br label %drop_results

drop_results:
  %instead = phi ptr [ %none, %decline ], [ null, %raise ]
  %decrease = call ptr @function(ptr %table, i64 $Py_DecRef)
  call void %decrease(ptr %results)
  br label %finish

finish:
  %outcome = phi ptr [ %results, %ran ], [ %instead, %drop_results ]
  call void @free(ptr %memory)
  ret ptr %outcome
}
