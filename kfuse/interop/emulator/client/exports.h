/* The list of exports, for whoever defines these. The versions of one name go from the oldest to the newest.
 *
 * NEWER(name, suffix, since)        what the name means from the release `since` of CUDA on
 * TWINS(name, suffix, since, twin)  the same, with a twin for per-thread default streams
 * LOCAL(name, suffix, since)        one that needs no server
 */
#define PLAIN(name) NEWER(name, , 0)
#define AGAIN(name, since) PLAIN(name) NEWER(name, _v2, since)
#define ASYNC(name) TWINS(name, , 0, _ptsz)

LOCAL(cuGetProcAddress, , 0) LOCAL(cuGetProcAddress, _v2, 12000) LOCAL(cuGetExportTable, , 0)
LOCAL(cuDriverGetVersion, , 0) LOCAL(cuCtxGetCurrent, , 0) LOCAL(cuThreadExchangeStreamCaptureMode, , 0)

/* devices.py */
PLAIN(cuInit) PLAIN(cuGetErrorName) PLAIN(cuGetErrorString) PLAIN(cuProfilerStart) PLAIN(cuProfilerStop)
PLAIN(cuDeviceGet) PLAIN(cuDeviceGetCount) PLAIN(cuDeviceGetName) PLAIN(cuDeviceGetAttribute)
PLAIN(cuDeviceComputeCapability) PLAIN(cuDeviceGetPCIBusId) PLAIN(cuDeviceCanAccessPeer)
AGAIN(cuDeviceGetUuid, 11040) NEWER(cuDeviceTotalMem, _v2, 3020)

/* contexts.py */
PLAIN(cuDevicePrimaryCtxRetain) PLAIN(cuDevicePrimaryCtxGetState) AGAIN(cuDevicePrimaryCtxRelease, 11000)
AGAIN(cuDevicePrimaryCtxReset, 11000) AGAIN(cuDevicePrimaryCtxSetFlags, 11000)
NEWER(cuCtxCreate, _v2, 3020) NEWER(cuCtxCreate, _v3, 11040) NEWER(cuCtxCreate, _v4, 12050) AGAIN(cuCtxDestroy, 4000)
PLAIN(cuCtxSetCurrent) AGAIN(cuCtxPushCurrent, 4000) AGAIN(cuCtxPopCurrent, 4000)
AGAIN(cuCtxGetDevice, 13000) AGAIN(cuCtxSynchronize, 13000) PLAIN(cuCtxGetId) PLAIN(cuCtxGetFlags)
PLAIN(cuCtxGetApiVersion) PLAIN(cuCtxGetLimit) PLAIN(cuCtxSetLimit) PLAIN(cuCtxGetStreamPriorityRange)
PLAIN(cuCtxSetCacheConfig) PLAIN(cuCtxEnablePeerAccess) PLAIN(cuCtxDisablePeerAccess)

/* memory.py */
NEWER(cuMemAlloc, _v2, 3020) NEWER(cuMemAllocPitch, _v2, 3020) PLAIN(cuMemAllocManaged) ASYNC(cuMemAllocAsync)
NEWER(cuMemAllocHost, _v2, 3020) PLAIN(cuMemHostAlloc) NEWER(cuMemFree, _v2, 3020) ASYNC(cuMemFreeAsync)
PLAIN(cuMemFreeHost) AGAIN(cuMemHostRegister, 6050) PLAIN(cuMemHostUnregister)
NEWER(cuMemHostGetDevicePointer, _v2, 3020) NEWER(cuMemGetInfo, _v2, 3020) NEWER(cuMemGetAddressRange, _v2, 3020)
PLAIN(cuPointerGetAttribute) PLAIN(cuPointerGetAttributes) PLAIN(cuPointerSetAttribute) AGAIN(cuMemAdvise, 12020)
ASYNC(cuMemPrefetchAsync) TWINS(cuMemPrefetchAsync, _v2, 12020, _ptsz)

/* pools.py */
PLAIN(cuDeviceGetMemPool) PLAIN(cuDeviceGetDefaultMemPool) PLAIN(cuMemPoolCreate) PLAIN(cuMemPoolGetAttribute)
PLAIN(cuMemPoolSetAttribute) ASYNC(cuMemAllocFromPoolAsync)

/* copies.py */
#define BOTH(name) TWINS(name, , 0, _ptds) ASYNC(name##Async)
#define COPY(name) TWINS(name, _v2, 3020, _ptds) TWINS(name##Async, _v2, 3020, _ptsz)
#define FILL(name) TWINS(name, _v2, 3020, _ptds) ASYNC(name##Async)
BOTH(cuMemcpy) BOTH(cuMemcpyPeer) TWINS(cuMemcpy2DUnaligned, _v2, 3020, _ptds)
COPY(cuMemcpyHtoD) COPY(cuMemcpyDtoH) COPY(cuMemcpyDtoD) COPY(cuMemcpy2D) COPY(cuMemcpy3D)
FILL(cuMemsetD8) FILL(cuMemsetD16) FILL(cuMemsetD32) FILL(cuMemsetD2D8) FILL(cuMemsetD2D16) FILL(cuMemsetD2D32)

/* modules.py */
PLAIN(cuModuleLoad) PLAIN(cuModuleLoadData) PLAIN(cuModuleLoadDataEx) PLAIN(cuModuleLoadFatBinary) PLAIN(cuModuleUnload)
PLAIN(cuModuleGetFunction) NEWER(cuModuleGetGlobal, _v2, 3020) PLAIN(cuModuleGetLoadingMode)
PLAIN(cuLibraryLoadData) PLAIN(cuLibraryLoadFromFile) PLAIN(cuLibraryUnload) PLAIN(cuLibraryGetKernel)
PLAIN(cuLibraryGetModule) PLAIN(cuLibraryGetGlobal) PLAIN(cuKernelGetFunction) PLAIN(cuKernelGetLibrary)
PLAIN(cuFuncGetModule)

/* kernels.py */
ASYNC(cuLaunchKernel) ASYNC(cuLaunchKernelEx) PLAIN(cuFuncGetName) PLAIN(cuKernelGetName)
PLAIN(cuFuncGetParamInfo) PLAIN(cuFuncGetAttribute) PLAIN(cuFuncSetAttribute) PLAIN(cuFuncSetCacheConfig)
PLAIN(cuKernelGetParamInfo) PLAIN(cuKernelGetAttribute) PLAIN(cuKernelSetAttribute) PLAIN(cuKernelSetCacheConfig)
PLAIN(cuOccupancyMaxActiveBlocksPerMultiprocessor) PLAIN(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
PLAIN(cuOccupancyMaxPotentialBlockSize) PLAIN(cuOccupancyMaxPotentialBlockSizeWithFlags)

/* streams.py */
PLAIN(cuStreamCreate) PLAIN(cuStreamCreateWithPriority) AGAIN(cuStreamDestroy, 4000) ASYNC(cuStreamSynchronize)
ASYNC(cuStreamQuery) ASYNC(cuStreamWaitEvent) ASYNC(cuStreamGetFlags) ASYNC(cuStreamGetPriority) ASYNC(cuStreamGetId)
ASYNC(cuStreamGetDevice) ASYNC(cuStreamGetCtx) TWINS(cuStreamGetCtx, _v2, 12050, _ptsz)
ASYNC(cuLaunchHostFunc) ASYNC(cuStreamAddCallback)
PLAIN(cuEventCreate) AGAIN(cuEventDestroy, 4000) ASYNC(cuEventRecord) ASYNC(cuEventRecordWithFlags)
PLAIN(cuEventSynchronize) PLAIN(cuEventQuery) AGAIN(cuEventElapsedTime, 12080)

/* captures.py */
TWINS(cuStreamBeginCapture, _v2, 10010, _ptsz) ASYNC(cuStreamEndCapture) ASYNC(cuStreamIsCapturing)
ASYNC(cuStreamGetCaptureInfo) TWINS(cuStreamGetCaptureInfo, _v2, 11030, _ptsz)
TWINS(cuStreamGetCaptureInfo, _v3, 12030, _ptsz)

/* graphs.py */
PLAIN(cuGraphCreate) PLAIN(cuGraphClone) PLAIN(cuGraphDestroy) PLAIN(cuGraphDestroyNode)
AGAIN(cuGraphAddKernelNode, 12000) PLAIN(cuGraphAddMemsetNode) PLAIN(cuGraphAddMemcpyNode) PLAIN(cuGraphAddEmptyNode)
PLAIN(cuGraphAddChildGraphNode) AGAIN(cuGraphAddDependencies, 12030)
PLAIN(cuGraphGetNodes) PLAIN(cuGraphGetRootNodes) AGAIN(cuGraphGetEdges, 12030) PLAIN(cuGraphNodeGetType)
AGAIN(cuGraphNodeGetDependencies, 12030) AGAIN(cuGraphNodeGetDependentNodes, 12030)
AGAIN(cuGraphKernelNodeGetParams, 12000) AGAIN(cuGraphKernelNodeSetParams, 12000) PLAIN(cuGraphKernelNodeGetAttribute)
PLAIN(cuGraphMemsetNodeGetParams) PLAIN(cuGraphMemcpyNodeGetParams) PLAIN(cuGraphChildGraphNodeGetGraph)
AGAIN(cuGraphInstantiate, 11000) PLAIN(cuGraphInstantiateWithFlags) ASYNC(cuGraphUpload) ASYNC(cuGraphLaunch)
AGAIN(cuGraphExecKernelNodeSetParams, 12000) NEWER(cuGraphExecUpdate, _v2, 12000) PLAIN(cuGraphExecDestroy)
PLAIN(cuGraphNodeSetEnabled) PLAIN(cuGraphNodeGetEnabled)

#undef LOCAL
#undef NEWER
#undef TWINS
