/* Allocating, freeing and registering memory. */

#include <stdint.h>

#include "runtime.h"

enum { PITCH_ALIGNMENT = 512, MAPPED = 2, NO_DEVICE = -2, MANAGED_MEMORY = 3 };
enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9 }; /* of CUpointer_attribute */

/* The start of cudaPointerAttributes. */
typedef struct {
    int type, device;
    const void *on_device, *on_host;
} pointer_attributes;

/* The driver refuses to allocate nothing, for which the runtime gives a null pointer. */
#define ALLOCATED(address, size, call) (!(address) ? INVALID_VALUE : (*(address) = NULL, (size) ? (call) : SUCCESS))

static int allocate_rows(void **address, size_t *pitch, size_t width, size_t height) {
    REQUIRE(pitch, INVALID_VALUE);
    *pitch = (width + PITCH_ALIGNMENT - 1) / PITCH_ALIGNMENT * PITCH_ALIGNMENT;
    REQUIRE(*pitch >= width && (!height || *pitch <= SIZE_MAX / height), OUT_OF_MEMORY);
    return ALLOCATED(address, width && height, driver.cuMemAlloc_v2(address, *pitch * height));
}

static int describe(pointer_attributes *answer, const void *address) {
    int type = 0, is_managed = false, device = 0;
    const int asked[] = {MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL};
    REQUIRE(answer, INVALID_VALUE);
    TRY(driver.cuPointerGetAttributes(3, asked, (void *[]){&type, &is_managed, &device}, address));
    if (is_managed) type = MANAGED_MEMORY;
    *answer = (pointer_attributes){
        .type = type,
        .device = type ? device : NO_DEVICE,
        .on_device = type ? address : NULL,
        .on_host = type == DEVICE_MEMORY ? NULL : address,
    };
    return SUCCESS;
}

CALL(cudaMalloc, (void **address, size_t size), ALLOCATED(address, size, driver.cuMemAlloc_v2(address, size)))
CALL(cudaMallocPitch, (void **address, size_t *pitch, size_t width, size_t height),
     allocate_rows(address, pitch, width, height))
CALL(cudaMallocManaged, (void **address, size_t size, unsigned flags),
     ALLOCATED(address, size, driver.cuMemAllocManaged(address, size, flags)))
CALL(cudaHostAlloc, (void **address, size_t size, unsigned flags),
     ALLOCATED(address, size, driver.cuMemHostAlloc(address, size, flags | MAPPED)))
CALL(cudaMallocHost, (void **address, size_t size), cudaHostAlloc(address, size, 0))
STREAM_CALL(cudaMallocAsync, (void **address, size_t size, handle stream),
            ALLOCATED(address, size, driver.cuMemAllocAsync(address, size, stream)))

CALL(cudaFree, (void *address), address ? driver.cuMemFree_v2(address) : SUCCESS)
CALL(cudaFreeHost, (void *address), address ? driver.cuMemFreeHost(address) : SUCCESS)
STREAM_CALL(cudaFreeAsync, (void *address, handle stream), address ? driver.cuMemFreeAsync(address, stream) : SUCCESS)

CALL(cudaHostRegister, (void *address, size_t size, unsigned flags),
     address && size ? driver.cuMemHostRegister_v2(address, size, flags) : INVALID_VALUE)
CALL(cudaHostUnregister, (void *address), driver.cuMemHostUnregister(address))
CALL(cudaHostGetDevicePointer, (void **mapped, void *address, unsigned flags),
     mapped ? driver.cuMemHostGetDevicePointer_v2(mapped, address, flags) : INVALID_VALUE)

CALL(cudaPointerGetAttributes, (pointer_attributes *answer, const void *address), describe(answer, address))
CALL(cudaMemGetInfo, (size_t *unused, size_t *total),
     unused && total ? driver.cuMemGetInfo_v2(unused, total) : INVALID_VALUE)
