/* Streams and events, whose flags are the driver's too. */

#include "runtime.h"

CALL(cudaStreamCreateWithFlags, (handle *stream, unsigned flags),
     stream ? driver.cuStreamCreate(stream, flags) : INVALID_VALUE)
CALL(cudaStreamCreateWithPriority, (handle *stream, unsigned flags, int priority),
     stream ? driver.cuStreamCreateWithPriority(stream, flags, priority) : INVALID_VALUE)
CALL(cudaStreamCreate, (handle *stream), cudaStreamCreateWithFlags(stream, 0))
CALL(cudaStreamDestroy, (handle stream), driver.cuStreamDestroy_v2(stream))
CALL(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest),
     driver.cuCtxGetStreamPriorityRange(least ? least : &(int){0}, greatest ? greatest : &(int){0}))

STREAM_CALL(cudaStreamSynchronize, (handle stream), driver.cuStreamSynchronize(stream))
STREAM_CALL(cudaStreamQuery, (handle stream), driver.cuStreamQuery(stream))
STREAM_CALL(cudaStreamWaitEvent, (handle stream, handle event, unsigned flags),
            driver.cuStreamWaitEvent(stream, event, flags))
STREAM_CALL(cudaStreamAddCallback, (handle stream, stream_callback *function, void *data, unsigned flags),
            driver.cuStreamAddCallback(stream, function, data, flags))
STREAM_CALL(cudaLaunchHostFunc, (handle stream, host_function *function, void *data),
            driver.cuLaunchHostFunc(stream, function, data))

CALL(cudaEventCreateWithFlags, (handle *event, unsigned flags),
     event ? driver.cuEventCreate(event, flags) : INVALID_VALUE)
CALL(cudaEventCreate, (handle *event), cudaEventCreateWithFlags(event, 0))
CALL(cudaEventDestroy, (handle event), driver.cuEventDestroy_v2(event))
CALL(cudaEventSynchronize, (handle event), driver.cuEventSynchronize(event))
CALL(cudaEventQuery, (handle event), driver.cuEventQuery(event))
CALL(cudaEventElapsedTime, (float *milliseconds, handle start, handle stop),
     milliseconds ? driver.cuEventElapsedTime_v2(milliseconds, start, stop) : INVALID_VALUE)

STREAM_CALL(cudaEventRecord, (handle event, handle stream), driver.cuEventRecord(event, stream))
STREAM_CALL(cudaEventRecordWithFlags, (handle event, handle stream, unsigned flags),
            driver.cuEventRecordWithFlags(event, stream, flags))
