// The part of the CUDA runtime that is linked into the program: what each thread keeps for itself, and launches.
// abi.py puts `kfuse_call_number` in front, and appends a function for each call that goes to Python as it is.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

extern "C" {
extern void* __dso_handle;
void __cxa_finalize(void*);
[[noreturn]] void __real_exit(int);
int main(int, char**, char**);
extern char** environ;
}

namespace {

struct Dim3 { uint32_t x, y, z; };
struct Configuration { Dim3 grid, block; uint64_t shared_bytes; };

// cudaLaunchAttribute and cudaLaunchConfig_t.
struct Attribute { uint32_t id; uint64_t value[8]; };
struct ExtendedConfiguration : Configuration { void* stream; const Attribute* attributes; uint32_t count; };

// As in kernels.py. A launch's message is the kernel, the configuration, and each argument after the last.
struct Signature { uint32_t message_bytes, count, sizes[]; };

// As in abi.py.
struct Table { int64_t fault; void* calls[]; };

// Static constructors call the runtime while the library is being loaded, so nobody can hand it the table before.
Table* table() {
    static Table* const found = [] {
        const uint64_t address = strtoull(getenv("KFUSE_RUNTIME_TABLE"), nullptr, 10);
        unsetenv("KFUSE_RUNTIME_TABLE");
        return reinterpret_cast<Table*>(address);
    }();
    return found;
}

const int MISSING_CONFIGURATION = 52, INVALID_CONFIGURATION = 9, NOT_SUPPORTED = 801;
const int DEEPEST = 64;  // the arguments of a launch may launch too

thread_local int last_error, depth;
thread_local Configuration configurations[DEEPEST];

int noted(int error) {
    if (error) last_error = error;
    return error;
}

// Nothing, the cache's policy, the way of waiting, leave to start early, and priority.
bool is_a_hint(const Attribute& each) { return each.id <= 1 || each.id == 3 || each.id == 6 || each.id == 8; }

template <class... Arguments>
int call(kfuse_call_number number, Arguments... arguments) {
    return noted(reinterpret_cast<int (*)(Arguments...)>(table()->calls[number])(arguments...));
}

}  // namespace

extern "C" {

int cudaPeekAtLastError() { return table()->fault ? table()->fault : last_error; }

int cudaGetLastError() {
    const int error = cudaPeekAtLastError();
    last_error = 0;
    return error;
}

const char* cudaGetErrorName(int error) {
    const char* text = "";
    call(kfuse_error_name, &text, error);
    return text;
}

const char* cudaGetErrorString(int error) {
    const char* text = "";
    call(kfuse_error_string, &text, error);
    return text;
}

void** __cudaRegisterFatBinary(void*) { return reinterpret_cast<void**>(table()); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }

void __cudaRegisterFunction(void**, void* stub, char*, const char* name) { call(kfuse_register_kernel, stub, name); }
void __cudaRegisterVar(void**, void* shadow, char*, const char* name) { call(kfuse_register_variable, shadow, name); }

unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, uint64_t shared_bytes, void*) {
    if (depth == DEEPEST) return noted(INVALID_CONFIGURATION);
    configurations[depth++] = {grid, block, shared_bytes};
    return 0;
}

int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, uint64_t* shared_bytes, void** stream) {
    if (!depth) return noted(MISSING_CONFIGURATION);
    const Configuration& top = configurations[--depth];
    *grid = top.grid, *block = top.block, *shared_bytes = top.shared_bytes, *stream = nullptr;
    return 0;
}

int __cudaGetKernel(const Signature** kernel, const void* stub) { return call(kfuse_find_kernel, kernel, stub); }

int __cudaLaunchKernel(const Signature* kernel, Dim3 grid, Dim3 block, void** arguments, uint64_t shared_bytes, void*) {
    if (!kernel) return cudaPeekAtLastError();
    const Configuration configuration = {grid, block, shared_bytes};
    char message[kernel->message_bytes], *end = message;
    const auto append = [&](const void* data, size_t size) { memcpy(end, data, size), end += size; };
    append(&kernel, sizeof kernel);
    append(&configuration, sizeof configuration);
    for (uint32_t k = 0; k < kernel->count; ++k) append(arguments[k], kernel->sizes[k]);
    return call(kfuse_launch, &message[0], uint64_t(end - message));
}

int cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, uint64_t shared_bytes, void* stream) {
    const Signature* kernel = nullptr;
    const int error = __cudaGetKernel(&kernel, stub);
    return error ? error : __cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

int cudaLaunchKernelExC(const ExtendedConfiguration* given, const void* stub, void** arguments) {
    for (uint32_t k = 0; k < given->count; ++k) {
        if (!is_a_hint(given->attributes[k])) return noted(NOT_SUPPORTED);
    }
    return cudaLaunchKernel(stub, given->grid, given->block, arguments, given->shared_bytes, given->stream);
}

// The program's destructors may call the runtime, and pending launches need LLVM and the driver, so those go last.
[[noreturn]] void __wrap_exit(int status) {
    __cxa_finalize(&__dso_handle);
    call(kfuse_finish);
    __real_exit(status);
}

void kfuse_run_main(int count, char** arguments) { __wrap_exit(main(count, arguments, environ)); }

}  // extern "C"
