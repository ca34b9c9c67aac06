target triple = "nvptx64-nvidia-cuda"

%pair = type { ptr, i32, [2 x half] }

@tile = internal addrspace(3) global [64 x float] undef, align 4
@dynamic = external addrspace(3) global [0 x i8], align 16
@weights = addrspace(4) externally_initialized global [3 x float] [float 1.0, float 0.5, float -2.0]
@count = addrspace(1) global i32 7
@link = addrspace(1) global { ptr addrspace(1), i16 } { ptr addrspace(1) getelementptr (i8, ptr addrspace(1) @count, i64 2), i16 3 }
@format = private constant [4 x i8] c"%d\0A\00"

declare i32 @vprintf(ptr, ptr)
declare float @__nv_fabsf(float)

define internal float @twice(float %x) {
  %y = fmul contract float %x, 2.0
  %z = fadd contract float %y, 1.0
  ret float %z
}

define ptx_kernel void @k(ptr noalias %out, ptr byval(%pair) align 8 %pair, i32 %n, i1 %flag, <2 x float> %v) "nvvm.maxntid"="256" {
entry:
  %local = alloca [4 x i32], align 4
  %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %wide = sext i32 %tid to i64
  %in = load ptr, ptr %pair, align 8
  %field = getelementptr inbounds %pair, ptr %pair, i32 0, i32 2, i64 1
  %half = load half, ptr %field, align 2
  %float = fpext half %half to float
  call void @llvm.memcpy.p0.p0.i64(ptr %local, ptr %in, i64 16, i1 false)
  call void @llvm.memset.p0.i64(ptr %out, i8 1, i64 8, i1 false)
  switch i32 %n, label %loop [ i32 0, label %done
                               i32 1, label %other ]
loop:
  %i = phi i32 [ 0, %entry ], [ %next, %loop ]
  %slot = getelementptr [64 x float], ptr addrspace(3) @tile, i32 0, i32 %i
  %weight = load float, ptr addrspace(4) getelementptr (float, ptr addrspace(4) @weights, i64 1), align 4
  %scaled = call float @twice(float %weight)
  %root = call float @llvm.sqrt.f32(float %scaled)
  store float %root, ptr addrspace(3) %slot, align 4
  %next = add nsw i32 %i, 1
  %more = icmp slt i32 %next, %n
  br i1 %more, label %loop, label %other
other:
  call void @llvm.nvvm.barrier0()
  %quotient = sdiv i32 %tid, 3
  %shifted = shl i32 %quotient, %n
  %lane = call i32 @llvm.nvvm.shfl.sync.down.i32(i32 -1, i32 %shifted, i32 1, i32 31)
  %bits = call i32 asm "add.s32 $0, $1, 5;", "=r,r"(i32 %lane)
  %old = atomicrmw add ptr addrspace(1) @count, i32 %bits syncscope("device") monotonic, align 4
  %swap = cmpxchg ptr %in, i32 %old, i32 0 seq_cst monotonic, align 4
  %seen = extractvalue { i32, i1 } %swap, 0
  fence syncscope("block") seq_cst
  %both = insertelement <2 x float> %v, float %float, i32 1
  %turned = shufflevector <2 x float> %both, <2 x float> poison, <2 x i32> <i32 1, i32 0>
  %negated = fneg <2 x float> %turned
  %first = extractelement <2 x float> %negated, i32 %seen
  %whole = fptosi float %first to i64
  %address = ptrtoint ptr %out to i64
  %moved = add i64 %address, %wide
  %pointer = inttoptr i64 %moved to ptr
  %generic = addrspacecast ptr addrspace(3) @dynamic to ptr
  %chosen = select i1 %flag, ptr %pointer, ptr %generic
  store volatile i64 %whole, ptr %chosen, align 8
  %linked = load ptr addrspace(1), ptr addrspace(1) @link, align 8
  store <2 x float> %negated, ptr addrspace(1) %linked, align 8
  %printed = call i32 @vprintf(ptr @format, ptr %local)
  br label %done
done:
  ret void
}
