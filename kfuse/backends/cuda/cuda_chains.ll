; Launches each call of a table. Returns 0; or -1 if another context is current; or a call's index << 32 | its error.

; cuCtxGetCurrent, cuLaunchKernel, the context and the number of calls, which follow.
%Header = type { ptr, ptr, ptr, i64 }
; The function; the grid and the block; shared bytes; where its arguments start, and their size.
%Call = type { ptr, [3 x i32], [3 x i32], i32, i64, i64 }

define i64 @launch_chain(ptr %table, ptr %stream, ptr %arguments) {
entry:
  %current = alloca ptr
  %extra = alloca [5 x i64]
  %header = load %Header, ptr %table
  %get_current = extractvalue %Header %header, 0
  %launch_kernel = extractvalue %Header %header, 1
  %context = extractvalue %Header %header, 2
  %count = extractvalue %Header %header, 3
  %calls = getelementptr %Header, ptr %table, i64 1
  store ptr null, ptr %current
  %ignored = call i32 %get_current(ptr %current)
  %found = load ptr, ptr %current
  %is_ours = icmp eq ptr %found, %context
  br i1 %is_ours, label %next, label %other_context

next:
  %index = phi i64 [ 0, %entry ], [ %following, %launch ]
  %is_over = icmp eq i64 %index, %count
  br i1 %is_over, label %done, label %launch

launch:
  %row = getelementptr %Call, ptr %calls, i64 %index
  %call = load %Call, ptr %row
  %function = extractvalue %Call %call, 0
  %grid.x = extractvalue %Call %call, 1, 0
  %grid.y = extractvalue %Call %call, 1, 1
  %grid.z = extractvalue %Call %call, 1, 2
  %block.x = extractvalue %Call %call, 2, 0
  %block.y = extractvalue %Call %call, 2, 1
  %block.z = extractvalue %Call %call, 2, 2
  %shared = extractvalue %Call %call, 3
  %start = extractvalue %Call %call, 4
  %size = extractvalue %Call %call, 5

  ; The driver takes packed arguments as a list: 1, their address, 2, the address of their size, 0.
  %own = getelementptr i8, ptr %arguments, i64 %start
  %own.size = getelementptr %Call, ptr %row, i64 0, i32 5
  %extra.1 = getelementptr i64, ptr %extra, i64 1
  %extra.3 = getelementptr i64, ptr %extra, i64 3
  store [5 x i64] [i64 1, i64 0, i64 2, i64 0, i64 0], ptr %extra
  store ptr %own, ptr %extra.1
  store ptr %own.size, ptr %extra.3
  %has_none = icmp eq i64 %size, 0
  %packed = select i1 %has_none, ptr null, ptr %extra

  %error = call i32 %launch_kernel(ptr %function, i32 %grid.x, i32 %grid.y, i32 %grid.z,
                                   i32 %block.x, i32 %block.y, i32 %block.z,
                                   i32 %shared, ptr %stream, ptr null, ptr %packed)
  %following = add i64 %index, 1
  %is_fine = icmp eq i32 %error, 0
  br i1 %is_fine, label %next, label %failed

failed:
  %high = shl i64 %index, 32
  %low = zext i32 %error to i64
  %outcome = or i64 %high, %low
  ret i64 %outcome

other_context:
  ret i64 -1

done:
  ret i64 0
}
