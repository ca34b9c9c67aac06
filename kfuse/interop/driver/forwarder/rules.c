/* The calls that the forwarder understands. */
#include "forwarder.h"

#define RULE(name, handler, variant) [INDEX_##name] = {handler, variant},
#define HARMLESS(name) RULE(name, on_harmless, 0)
/* With the twin that takes the default stream for the thread's own. */
#define SYNC(name, handler, variant) RULE(name, handler, variant) RULE(name##_ptds, handler, variant)
#define ASYNC(name, handler, variant) RULE(name, handler, variant) RULE(name##_ptsz, handler, variant)

const rule RULES[EXPORTS] = {
    /* These neither make work, nor wait for it, nor depend on it. */
    HARMLESS(cuCtxGetApiVersion) HARMLESS(cuCtxGetCurrent) HARMLESS(cuCtxGetDevice) HARMLESS(cuCtxGetDevice_v2)
    HARMLESS(cuCtxGetFlags) HARMLESS(cuCtxGetId) HARMLESS(cuCtxGetLimit) HARMLESS(cuCtxGetStreamPriorityRange)
    HARMLESS(cuCtxPopCurrent_v2) HARMLESS(cuCtxPushCurrent_v2) HARMLESS(cuCtxSetCurrent) HARMLESS(cuDeviceGet)
    HARMLESS(cuDeviceGetAttribute) HARMLESS(cuDeviceGetCount) HARMLESS(cuDeviceGetName) HARMLESS(cuDeviceGetUuid)
    HARMLESS(cuDeviceGetUuid_v2) HARMLESS(cuDevicePrimaryCtxGetState) HARMLESS(cuDevicePrimaryCtxRetain)
    HARMLESS(cuDeviceTotalMem_v2) HARMLESS(cuDriverGetVersion) HARMLESS(cuEventCreate) HARMLESS(cuFuncGetAttribute)
    HARMLESS(cuFuncGetName) HARMLESS(cuFuncGetParamInfo) HARMLESS(cuFuncSetCacheConfig) HARMLESS(cuGetErrorName)
    HARMLESS(cuGetErrorString) HARMLESS(cuGetExportTable) HARMLESS(cuKernelGetAttribute) HARMLESS(cuKernelGetName)
    HARMLESS(cuKernelGetParamInfo) HARMLESS(cuKernelSetCacheConfig) HARMLESS(cuModuleGetLoadingMode)
    HARMLESS(cuOccupancyMaxActiveBlocksPerMultiprocessor) HARMLESS(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
    HARMLESS(cuThreadExchangeStreamCaptureMode)
    ASYNC(cuStreamIsCapturing, on_harmless, 0) ASYNC(cuStreamGetCaptureInfo_v2, on_harmless, 0)
    ASYNC(cuStreamGetCaptureInfo_v3, on_harmless, 0) ASYNC(cuStreamGetCtx, on_harmless, 0)
    ASYNC(cuStreamGetId, on_harmless, 0)

    /* The driver and its contexts */
    RULE(cuInit, on_init, 0) RULE(cuGetProcAddress, on_get_address, 0) RULE(cuGetProcAddress_v2, on_get_address, 0)
    RULE(cuCtxDestroy, on_context_end, DESTRUCTION) RULE(cuCtxDestroy_v2, on_context_end, DESTRUCTION)
    RULE(cuCtxDetach, on_context_end, DESTRUCTION) RULE(cuDevicePrimaryCtxReset, on_context_end, RESET)
    RULE(cuDevicePrimaryCtxReset_v2, on_context_end, RESET) RULE(cuDevicePrimaryCtxRelease, on_context_end, RELEASE)
    RULE(cuDevicePrimaryCtxRelease_v2, on_context_end, RELEASE)

    /* Code */
    RULE(cuModuleLoad, on_load, FROM_FILE) RULE(cuModuleLoadData, on_load, 0) RULE(cuModuleLoadDataEx, on_load, 0)
    RULE(cuModuleLoadFatBinary, on_load, 0) RULE(cuLibraryLoadData, on_load, IS_LIBRARY)
    RULE(cuLibraryLoadFromFile, on_load, IS_LIBRARY | FROM_FILE) RULE(cuModuleUnload, on_unload, 0)
    RULE(cuLibraryUnload, on_unload, 0) RULE(cuLibraryGetModule, on_get_module, 0)
    RULE(cuModuleGetFunction, on_get_kernel, 0) RULE(cuLibraryGetKernel, on_get_kernel, IS_LIBRARY)
    RULE(cuKernelGetFunction, on_get_function, 0) RULE(cuModuleGetGlobal_v2, on_get_variable, 0)
    RULE(cuLibraryGetGlobal, on_get_variable, 0) RULE(cuLibraryGetManaged, on_get_variable, 0)

    /* Memory */
    RULE(cuMemAlloc_v2, on_allocate, DEVICE_MEMORY) RULE(cuMemAllocPitch_v2, on_allocate, PITCHED_MEMORY)
    ASYNC(cuMemAllocAsync, on_allocate, POOL_MEMORY) ASYNC(cuMemAllocFromPoolAsync, on_allocate, OTHER_POOL_MEMORY)
    RULE(cuMemAllocManaged, on_allocate, SHARED_MEMORY) RULE(cuMemAllocHost_v2, on_allocate, SHARED_MEMORY)
    RULE(cuMemHostAlloc, on_allocate, SHARED_MEMORY) RULE(cuMemHostRegister, on_allocate, REGISTERED_MEMORY)
    RULE(cuMemHostRegister_v2, on_allocate, REGISTERED_MEMORY) RULE(cuMemFree_v2, on_free, 0)
    ASYNC(cuMemFreeAsync, on_free, IS_ASYNC) RULE(cuMemFreeHost, on_free, FREES_HOST_MEMORY)
    RULE(cuMemHostUnregister, on_free, FREES_HOST_MEMORY) RULE(cuMemGetInfo_v2, on_memory_info, 0)
    RULE(cuPointerGetAttribute, on_address_query, 2) RULE(cuPointerGetAttributes, on_address_query, 3)

    /* Memory that others can see, with the position of its address if that is known */
    RULE(cuIpcGetMemHandle, on_export, 1) RULE(cuMemGetHandleForAddressRange, on_export, 1)
    RULE(cuMemPoolExportPointer, on_export, 1) RULE(cuPointerSetAttribute, on_export, 2)
    RULE(cuIpcOpenMemHandle, on_export, 0) RULE(cuIpcOpenMemHandle_v2, on_export, 0)
    RULE(cuMemExportToShareableHandle, on_export, 0) RULE(cuMemImportFromShareableHandle, on_export, 0)
    RULE(cuMemPoolExportToShareableHandle, on_export, 0) RULE(cuMemPoolImportPointer, on_export, 0)
    RULE(cuImportExternalMemory, on_export, 0)

    /* What may be held */
    ASYNC(cuLaunchKernel, on_launch, false) ASYNC(cuLaunchCooperativeKernel, on_launch, true)
    ASYNC(cuLaunchKernelEx, on_launch_ex, 0) SYNC(cuMemsetD8_v2, on_fill, 1)
    ASYNC(cuMemsetD8Async, on_fill, 1 | IS_ASYNC) SYNC(cuMemsetD2D8_v2, on_fill, 1 | IS_2D)
    ASYNC(cuMemsetD2D8Async, on_fill, 1 | IS_2D | IS_ASYNC) SYNC(cuMemsetD16_v2, on_fill, 2)
    ASYNC(cuMemsetD16Async, on_fill, 2 | IS_ASYNC) SYNC(cuMemsetD2D16_v2, on_fill, 2 | IS_2D)
    ASYNC(cuMemsetD2D16Async, on_fill, 2 | IS_2D | IS_ASYNC) SYNC(cuMemsetD32_v2, on_fill, 4)
    ASYNC(cuMemsetD32Async, on_fill, 4 | IS_ASYNC) SYNC(cuMemsetD2D32_v2, on_fill, 4 | IS_2D)
    ASYNC(cuMemsetD2D32Async, on_fill, 4 | IS_2D | IS_ASYNC) SYNC(cuMemcpy, on_copy, 0)
    ASYNC(cuMemcpyAsync, on_copy, IS_ASYNC) SYNC(cuMemcpyDtoD_v2, on_copy, 0)
    ASYNC(cuMemcpyDtoDAsync_v2, on_copy, IS_ASYNC) SYNC(cuMemcpyHtoD_v2, on_copy, FROM_HOST)
    ASYNC(cuMemcpyHtoDAsync_v2, on_copy, FROM_HOST | IS_ASYNC) SYNC(cuMemcpy2D_v2, on_copy_2d, 0)
    SYNC(cuMemcpy2DUnaligned_v2, on_copy_2d, 0) ASYNC(cuMemcpy2DAsync_v2, on_copy_2d, IS_ASYNC)

    /* Streams and events */
    ASYNC(cuMemcpyDtoHAsync_v2, on_stream_work, 3) ASYNC(cuStreamQuery, on_stream_work, 0)
    ASYNC(cuStreamWaitEvent, on_stream_work, 0) ASYNC(cuEventRecord, on_event_record, 1)
    ASYNC(cuEventRecordWithFlags, on_event_record, 1) RULE(cuEventElapsedTime, on_elapsed_time, 0)
    RULE(cuEventElapsedTime_v2, on_elapsed_time, 0) ASYNC(cuStreamSynchronize, on_wait, FOR_A_STREAM)
    RULE(cuCtxSynchronize, on_wait, FOR_THE_CONTEXT) RULE(cuCtxSynchronize_v2, on_wait, FOR_A_CONTEXT)
    RULE(cuStreamCreate, on_stream_start, 0) RULE(cuStreamCreateWithPriority, on_stream_start, 0)
    RULE(cuStreamDestroy, on_stream_end, 0) RULE(cuStreamDestroy_v2, on_stream_end, 0)
    ASYNC(cuLaunchHostFunc, on_open_ended_work, IS_A_CALLBACK) ASYNC(cuLaunchHostFunc_v2, on_open_ended_work, 0)
    ASYNC(cuStreamAddCallback, on_open_ended_work, IS_A_CALLBACK)
    ASYNC(cuWaitExternalSemaphoresAsync, on_open_ended_work, 3)
    ASYNC(cuStreamBatchMemOp, on_open_ended_work, 0) ASYNC(cuStreamBatchMemOp_v2, on_open_ended_work, 0)
    ASYNC(cuStreamWaitValue32, on_open_ended_work, 0) ASYNC(cuStreamWaitValue32_v2, on_open_ended_work, 0)
    ASYNC(cuStreamWaitValue64, on_open_ended_work, 0) ASYNC(cuStreamWaitValue64_v2, on_open_ended_work, 0)

    /* Graphs */
    ASYNC(cuStreamBeginCapture, on_capture, 1) ASYNC(cuStreamBeginCaptureToCig, on_capture, 1)
    ASYNC(cuStreamBeginCaptureToGraph, on_capture, 1) ASYNC(cuStreamBeginCapture_v2, on_capture, 1)
    ASYNC(cuStreamBeginRecaptureToGraph, on_capture, 1) ASYNC(cuStreamEndCapture, on_capture, -1)
    ASYNC(cuStreamEndCaptureToCig, on_capture, -1)
    RULE(cuGraphInstantiate, on_instantiate, 0) RULE(cuGraphInstantiate_v2, on_instantiate, 0)
    RULE(cuGraphInstantiateWithFlags, on_instantiate, 2) ASYNC(cuGraphInstantiateWithParams, on_instantiate, 2)
    ASYNC(cuGraphLaunch, on_graph_launch, 0) RULE(cuGraphExecDestroy, on_graph_change, true)
    RULE(cuGraphExecBatchMemOpNodeSetParams, on_graph_change, false)
    RULE(cuGraphExecChildGraphNodeSetParams, on_graph_change, false)
    RULE(cuGraphExecEventRecordNodeSetEvent, on_graph_change, false)
    RULE(cuGraphExecEventWaitNodeSetEvent, on_graph_change, false)
    RULE(cuGraphExecExternalSemaphoresSignalNodeSetParams, on_graph_change, false)
    RULE(cuGraphExecExternalSemaphoresWaitNodeSetParams, on_graph_change, false)
    RULE(cuGraphExecHostNodeSetParams, on_graph_change, false)
    RULE(cuGraphExecKernelNodeSetParams, on_graph_change, false)
    RULE(cuGraphExecKernelNodeSetParams_v2, on_graph_change, false)
    RULE(cuGraphExecMemcpyNodeSetParams, on_graph_change, false)
    RULE(cuGraphExecMemsetNodeSetParams, on_graph_change, false) RULE(cuGraphExecNodeSetParams, on_graph_change, false)
    RULE(cuGraphExecUpdate, on_graph_change, false) RULE(cuGraphExecUpdate_v2, on_graph_change, false)
    RULE(cuGraphNodeSetEnabled, on_graph_change, false) RULE(cuGraphNodeGetEnabled, on_graph_change, false)
    RULE(cuGraphDestroy, on_graph_end, 0)
};
