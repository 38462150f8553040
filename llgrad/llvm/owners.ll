; Makes an ndarray own memory that another object keeps alive. owners.py builds the table.
;
; NumPy frees and resizes an array's memory through the array's own handler. This one leaves the
; lent memory alone, and lets go of its keeper when the array drops the handler.

; NumPy's PyDataMem_Handler, and then this module's own fields.
%Handler = type {
  [15 x i64],  ; 0 the name, most of its 127 bytes
  [8 x i8],    ; 1 the rest of those, and the version
  ptr,         ; 2 the first argument of the next four
  ptr,         ; 3 malloc
  ptr,         ; 4 calloc
  ptr,         ; 5 realloc
  ptr,         ; 6 free
  ptr,         ; 7 the keeper
  ptr,         ; 8 the lent memory
  i64          ; 9 its bytes
}

%Table = type {
  ptr,  ; 0 ndarray
  ptr   ; 1 PyArray_NewFromDescr
}

; The start of NumPy's ndarray, after Python's header.
%Fields = type {
  ptr,  ; 0 the data
  i32,  ; 1 the number of axes
  ptr,  ; 2 the shape
  ptr,  ; 3 the strides
  ptr,  ; 4 the base
  ptr,  ; 5 the dtype
  i32,  ; 6 the flags
  ptr,  ; 7 the weak references
  ptr,  ; 8 for the buffer protocol
  ptr   ; 9 the handler's capsule
}

@capsule_name = private constant [12 x i8] c"mem_handler\00"
@handler_name = private constant [7 x i8] c"llgrad\00"

declare ptr @malloc(i64)
declare ptr @calloc(i64, i64)
declare ptr @realloc(ptr, i64)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyErr_NoMemory()
declare i64 @PyLong_AsSsize_t(ptr)
declare ptr @PyCapsule_New(ptr, ptr, ptr)
declare ptr @PyCapsule_GetPointer(ptr, ptr)

define internal ptr @new_memory(ptr %handler, i64 %bytes) nounwind {
  %memory = call ptr @malloc(i64 %bytes)
  ret ptr %memory
}

define internal ptr @new_zeros(ptr %handler, i64 %count, i64 %size) nounwind {
  %memory = call ptr @calloc(i64 %count, i64 %size)
  ret ptr %memory
}

define internal ptr @resize(ptr %handler, ptr %memory, i64 %bytes) nounwind {
entry:
  %own = load %Handler, ptr %handler
  %lent = extractvalue %Handler %own, 8
  %is_lent = icmp eq ptr %memory, %lent
  %old = select i1 %is_lent, ptr null, ptr %memory
  %new = call ptr @realloc(ptr %old, i64 %bytes)
  %exists = icmp ne ptr %new, null
  %needs_copy = and i1 %is_lent, %exists
  br i1 %needs_copy, label %copy, label %done

copy:
  %before = extractvalue %Handler %own, 9
  %shrinks = icmp ult i64 %bytes, %before
  %kept = select i1 %shrinks, i64 %bytes, i64 %before
  call ptr @memcpy(ptr %new, ptr %lent, i64 %kept)
  br label %done

done:
  ret ptr %new
}

define internal void @release(ptr %handler, ptr %memory, i64 %bytes) nounwind {
  %lent.at = getelementptr %Handler, ptr %handler, i32 0, i32 8
  %lent = load ptr, ptr %lent.at
  %is_lent = icmp eq ptr %memory, %lent
  %old = select i1 %is_lent, ptr null, ptr %memory
  call void @free(ptr %old)
  ret void
}

define internal void @drop(ptr %capsule) nounwind {
  %handler = call ptr @PyCapsule_GetPointer(ptr %capsule, ptr @capsule_name)
  %keeper.at = getelementptr %Handler, ptr %handler, i32 0, i32 7
  %keeper = load ptr, ptr %keeper.at
  call void @free(ptr %handler)
  call void @Py_DecRef(ptr %keeper)
  ret void
}

; A Python function of a dense ndarray, which is the keeper, and of its bytes. `self` is a bytes
; object that holds the table.
define ptr @as_owner(ptr %self, ptr %args, i64 %count) nounwind {
entry:
  %table.at = getelementptr i8, ptr %self, i64 $BYTES_HEADER
  %table = load %Table, ptr %table.at
  %keeper = load ptr, ptr %args
  %bytes.at = getelementptr ptr, ptr %args, i64 1
  %bytes.object = load ptr, ptr %bytes.at
  %bytes = call i64 @PyLong_AsSsize_t(ptr %bytes.object)
  %fields.at = getelementptr i8, ptr %keeper, i64 $OBJECT_HEADER
  %fields = load %Fields, ptr %fields.at
  %data = extractvalue %Fields %fields, 0
  %end = getelementptr %Handler, ptr null, i64 1
  %size = ptrtoint ptr %end to i64
  %handler = call ptr @calloc(i64 1, i64 %size)
  %no_handler = icmp eq ptr %handler, null
  br i1 %no_handler, label %out_of_memory, label %fill

out_of_memory:
  call void @free(ptr %handler)
  %error = call ptr @PyErr_NoMemory()
  ret ptr %error

fill:
  %blank = insertvalue %Handler { [15 x i64] zeroinitializer, [8 x i8] c"\00\00\00\00\00\00\00\01",
      ptr null, ptr @new_memory, ptr @new_zeros, ptr @resize, ptr @release, ptr null, ptr null,
      i64 0 }, ptr %handler, 2
  %keeping = insertvalue %Handler %blank, ptr %keeper, 7
  %placed = insertvalue %Handler %keeping, ptr %data, 8
  %whole = insertvalue %Handler %placed, i64 %bytes, 9
  store %Handler %whole, ptr %handler
  call ptr @memcpy(ptr %handler, ptr @handler_name, i64 7)
  %capsule = call ptr @PyCapsule_New(ptr %handler, ptr @capsule_name, ptr @drop)
  %no_capsule = icmp eq ptr %capsule, null
  br i1 %no_capsule, label %out_of_memory, label %make

make:
  call void @Py_IncRef(ptr %keeper)
  %ndarray = extractvalue %Table %table, 0
  %new_array = extractvalue %Table %table, 1
  %axes = extractvalue %Fields %fields, 1
  %shape = extractvalue %Fields %fields, 2
  %strides = extractvalue %Fields %fields, 3
  %dtype = extractvalue %Fields %fields, 5
  call void @Py_IncRef(ptr %dtype)  ; the new array takes this reference
  %array = call ptr %new_array(ptr %ndarray, ptr %dtype, i32 %axes, ptr %shape, ptr %strides,
                               ptr %data, i32 $WRITEABLE, ptr null)
  %no_array = icmp eq ptr %array, null
  br i1 %no_array, label %fail, label %hand_over

fail:
  call void @Py_DecRef(ptr %capsule)
  ret ptr null

hand_over:
  %new.at = getelementptr i8, ptr %array, i64 $OBJECT_HEADER
  %flags.at = getelementptr %Fields, ptr %new.at, i32 0, i32 6
  %flags = load i32, ptr %flags.at
  %owning = or i32 %flags, $OWNDATA
  store i32 %owning, ptr %flags.at
  %capsule.at = getelementptr %Fields, ptr %new.at, i32 0, i32 9
  store ptr %capsule, ptr %capsule.at
  ret ptr %array
}
