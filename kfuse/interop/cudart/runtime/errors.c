/* Each thread's last error, and the fault that all calls return once a kernel has had one. */

#include <stdatomic.h>

#include "runtime.h"

enum { ILLEGAL_ADDRESS = 700, TIMEOUT = 702, ASSERTION = 710, STACK_ERROR = 714, LAUNCH_FAILURE = 719 };

static _Thread_local int last_error;
static atomic_int first_fault;

static bool is_a_fault(int error) {
    return error == ILLEGAL_ADDRESS || error == TIMEOUT || error == ASSERTION ||
           (STACK_ERROR <= error && error <= LAUNCH_FAILURE);
}

int fault(void) { return first_fault; }

int noted(int error) {
    if (is_a_fault(error)) atomic_compare_exchange_strong(&first_fault, &(int){SUCCESS}, error);
    if (error && error != NOT_READY) last_error = error;
    return error;
}

int cudaPeekAtLastError(void) { return fault() ? fault() : last_error; }

int cudaGetLastError(void) {
    int error = cudaPeekAtLastError();
    last_error = SUCCESS;
    return error;
}
