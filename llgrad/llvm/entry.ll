; A Python function that fills a call from its two arguments, and runs a sequence. The first is
; a list of ndarrays or of blocks, and the second holds the numbers. entry.py builds the table.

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
  i64,  ; 0 the kind, as _Kind in entry.py numbers them
  i64,  ; 1 the word
  i64,  ; 2 its place in its list
  i64,  ; 3 what to add to the address
  ptr,  ; 4 the dtype
  i64,  ; 5 the number of axes
  ptr,  ; 6 the shape
  ptr   ; 7 the strides
}

%Table = type {
  ptr,  ; 0 the items
  ptr,  ; 1 the call as sequence.ll takes it, with the words that never change
  i64,  ; 2 its bytes
  i64,  ; 3 the bytes of that and all the temporaries
  i64,  ; 4 the number of new ndarrays, or -1 if no list of them is wanted
  i64,  ; 5 whether to release the GIL
  ptr,  ; 6 what else to give: the object for success, and then one for each step's failure
  ptr,  ; 7 None
  ptr,  ; 8 "address"
  ptr,  ; 9 ndarray
  ptr,  ; 10 PyArray_NewFromDescr
  ptr   ; 11 run_sequence
}

declare i32 @memcmp(ptr, ptr, i64)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @malloc(i64)
declare void @free(ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyErr_NoMemory()
declare ptr @PyList_New(i64)
declare i32 @PyList_SetItem(ptr, i64, ptr)
declare ptr @PySequence_GetItem(ptr, i64)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare double @PyFloat_AsDouble(ptr)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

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
define ptr @enter(ptr %self, ptr %args, i64 %count) nounwind {
entry:
  %table = getelementptr i8, ptr %self, i64 $BYTES_HEADER
  %settings = load %Table, ptr %table
  %items = extractvalue %Table %settings, 0
  %model = extractvalue %Table %settings, 1
  %call_bytes = extractvalue %Table %settings, 2
  %all_bytes = extractvalue %Table %settings, 3
  %result_count = extractvalue %Table %settings, 4
  %releases = extractvalue %Table %settings, 5
  %outcomes = extractvalue %Table %settings, 6
  %none = extractvalue %Table %settings, 7
  %address.name = extractvalue %Table %settings, 8
  %ndarray = extractvalue %Table %settings, 9
  %new_array = extractvalue %Table %settings, 10
  %run_sequence = extractvalue %Table %settings, 11
  %padded_bytes = add i64 %all_bytes, $ALIGNMENT
  %memory = call ptr @malloc(i64 %padded_bytes)
  %no_memory = icmp eq ptr %memory, null
  br i1 %no_memory, label %out_of_memory, label %begin

out_of_memory:
  %error = call ptr @PyErr_NoMemory()
  ret ptr %error

begin:
  %memory.address = ptrtoint ptr %memory to i64
  %memory.above = add i64 %memory.address, $ALIGNMENT
  %call.address = and i64 %memory.above, -$ALIGNMENT
  %call = inttoptr i64 %call.address to ptr
  call ptr @memcpy(ptr %call, ptr %model, i64 %call_bytes)
  %wants_list = icmp sge i64 %result_count, 0
  br i1 %wants_list, label %make_list, label %start

make_list:
  %list = call ptr @PyList_New(i64 %result_count)
  %no_list = icmp eq ptr %list, null
  br i1 %no_list, label %finish, label %start

start:
  %results = phi ptr [ null, %begin ], [ %list, %make_list ]
  br label %next_item

next_item:
  %item = phi ptr [ %items, %start ], [ %item.next, %fill ]
  %kind = load i64, ptr %item
  %place.at = getelementptr %Item, ptr %item, i32 0, i32 2
  %place = load i64, ptr %place.at
  switch i64 %kind, label %fetch [ i64 $END, label %run
                                   i64 $RESULT, label %result
                                   i64 $TEMPORARY, label %fill ]

fetch:
  %is_number = icmp sge i64 %kind, $WORD
  %which = zext i1 %is_number to i64
  %holder.at = getelementptr ptr, ptr %args, i64 %which
  %holder = load ptr, ptr %holder.at
  %given = call ptr @PySequence_GetItem(ptr %holder, i64 %place)
  %is_missing = icmp eq ptr %given, null
  br i1 %is_missing, label %drop_results, label %fetched

fetched:
  call void @Py_DecRef(ptr %given)  ; its list keeps it alive
  switch i64 %kind, label %real [ i64 $BLOCK, label %block
                                  i64 $ARGUMENT, label %argument
                                  i64 $WORD, label %integer ]

block:
  %attribute = call ptr @PyObject_GetAttr(ptr %given, ptr %address.name)
  %no_attribute = icmp eq ptr %attribute, null
  br i1 %no_attribute, label %drop_results, label %block_address

block_address:
  %block.bits = call i64 @PyLong_AsUnsignedLongLongMask(ptr %attribute)
  call void @Py_DecRef(ptr %attribute)
  br label %fill

argument:
  %wanted = load %Item, ptr %item
  %does_fit = call i1 @fits(ptr %given, %Item %wanted, ptr %ndarray)
  br i1 %does_fit, label %data, label %instead

result:
  %layout = load %Item, ptr %item
  %dtype = extractvalue %Item %layout, 4
  %axes = extractvalue %Item %layout, 5
  %axes.narrow = trunc i64 %axes to i32
  %shape = extractvalue %Item %layout, 6
  %strides = extractvalue %Item %layout, 7
  call void @Py_IncRef(ptr %dtype)  ; the new array takes this reference
  %made = call ptr %new_array(ptr %ndarray, ptr %dtype, i32 %axes.narrow, ptr %shape,
                              ptr %strides, ptr null, i32 0, ptr null)
  %no_array = icmp eq ptr %made, null
  br i1 %no_array, label %drop_results, label %keep

keep:
  call i32 @PyList_SetItem(ptr %results, i64 %place, ptr %made)
  br label %data

data:
  %array = phi ptr [ %given, %argument ], [ %made, %keep ]
  %data.at = getelementptr %Array, ptr %array, i32 0, i32 2
  %data.bits = load i64, ptr %data.at
  br label %fill

integer:
  %integer.bits = call i64 @PyLong_AsUnsignedLongLongMask(ptr %given)
  br label %fill

real:
  %double = call double @PyFloat_AsDouble(ptr %given)
  %double.bits = bitcast double %double to i64
  %float = fptrunc double %double to float
  %float.narrow = bitcast float %float to i32
  %float.bits = zext i32 %float.narrow to i64
  %is_double = icmp eq i64 %kind, $DOUBLE
  %real.bits = select i1 %is_double, i64 %double.bits, i64 %float.bits
  br label %fill

fill:
  %base = phi i64 [ %call.address, %next_item ], [ %block.bits, %block_address ],
                  [ %data.bits, %data ], [ %integer.bits, %integer ], [ %real.bits, %real ]
  %offset.at = getelementptr %Item, ptr %item, i32 0, i32 3
  %offset = load i64, ptr %offset.at
  %value = add i64 %base, %offset
  %word.at = getelementptr %Item, ptr %item, i32 0, i32 1
  %word = load i64, ptr %word.at
  %value.at = getelementptr i64, ptr %call, i64 %word
  store i64 %value, ptr %value.at
  %item.next = getelementptr %Item, ptr %item, i64 1
  br label %next_item

run:
  %is_brief = icmp eq i64 %releases, 0
  br i1 %is_brief, label %with_gil, label %without_gil

with_gil:
  %status.held = call i32 %run_sequence(ptr %call)
  br label %ran

without_gil:
  %thread = call ptr @PyEval_SaveThread()
  %status.released = call i32 %run_sequence(ptr %call)
  call void @PyEval_RestoreThread(ptr %thread)
  br label %ran

ran:
  %status = phi i32 [ %status.held, %with_gil ], [ %status.released, %without_gil ]
  %succeeded = icmp slt i32 %status, 0
  %gives_list = and i1 %succeeded, %wants_list
  br i1 %gives_list, label %finish, label %look_up

look_up:
  %number = add i32 %status, 1
  %outcome.at = getelementptr ptr, ptr %outcomes, i32 %number
  %outcome = load ptr, ptr %outcome.at
  br label %instead

instead:
  %object = phi ptr [ %none, %argument ], [ %outcome, %look_up ]
  call void @Py_IncRef(ptr %object)
  br label %drop_results

; Null means that an exception is set.
drop_results:
  %other = phi ptr [ %object, %instead ], [ null, %fetch ], [ null, %block ], [ null, %result ]
  call void @Py_DecRef(ptr %results)
  br label %finish

finish:
  %answer = phi ptr [ %results, %ran ], [ %other, %drop_results ], [ null, %make_list ]
  call void @free(ptr %memory)
  ret ptr %answer
}
