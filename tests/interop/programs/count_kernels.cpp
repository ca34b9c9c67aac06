// Loaded by the driver through CUDA_INJECTION64_PATH. At exit, it says how many kernels CUPTI has seen run.
#include <cupti.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

static std::atomic<long> kernels;

static void lend(uint8_t** buffer, size_t* size, size_t* most) { *buffer = (uint8_t*)malloc(*size = 1 << 22), *most = 0; }

static void count(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t size) {
    for (CUpti_Activity* record = nullptr; !cuptiActivityGetNextRecord(buffer, size, &record);) kernels++;
    free(buffer);
}

extern "C" int InitializeInjection() {
    cuptiActivityRegisterCallbacks(lend, count);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    atexit([] { cuptiActivityFlushAll(1), fprintf(stderr, "CUPTI counts %ld\n", kernels.load()); });
    return 1;
}
