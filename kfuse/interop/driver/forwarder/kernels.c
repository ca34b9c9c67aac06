/* Kernels: their handles, where their parameters stand, and what the session has found out about them. */
#include "forwarder.h"

enum { MOST_THREADS, SHARED_BYTES, LOCAL_BYTES = 3, REGISTERS };

/* What the program got a handle for. A CUkernel serves every context. */
typedef struct {
    const module *module;
    word handle;
    bool is_kernel;
    char *name;
    kernel *kernels;
} symbol;

static map symbols;
static buffer numbered;

kernel *kernel_with_id(word id) { return id < FIRST_KERNEL ? NULL : ((kernel **)numbered.data)[id - FIRST_KERNEL]; }

word kernel_count(void) { return numbered.size / sizeof(kernel *); }

bool is_own_kernel(word handle) {
    const symbol *found = get(&symbols, handle, 0);
    return found && found->module->is_own;
}

static word attribute(const kernel *of, int number) {
    int value = 0;
    if (of->function) DRIVER(cuFuncGetAttribute, &value, number, of->function);
    return (word)value;
}

static void read_layout(kernel *of) {
    enum { PAST_THE_LAST = 1 };
    parameter each;
    int result;
    for (word k = 0; !(result = DRIVER(cuFuncGetParamInfo, of->function, k, &each.offset, &each.size)); k++) {
        append(&of->parameters, &each, sizeof each);
        of->parameter_bytes = each.offset + each.size;
    }
    of->has_layout = result == PAST_THE_LAST && of->parameter_bytes <= MOST_PARAMETER_BYTES;
}

static kernel *add_kernel(symbol *of, context *in) {
    kernel *added = NEW(kernel);
    *added = (kernel){.id = FIRST_KERNEL + (uint32_t)kernel_count(),
                      of->module,
                      in,
                      of->handle,
                      .function = of->is_kernel ? 0 : of->handle,
                      .next = of->kernels};
    append(&numbered, &added, sizeof added);
    if (of->is_kernel && !DRIVER(cuKernelGetFunction, &added->function, of->handle))
        put(&symbols, added->function, 0, of); /* as a graph's nodes have it */
    if (of->module->has_code && added->function) read_layout(added);
    added->most_threads = attribute(added, MOST_THREADS);
    buffer data = {0};
    append(&data, of->name, strlen(of->name) + 1);
    append(&data, added->parameters.data, added->parameters.size);
    tell(KERNEL,
         FIELDS(added->id, in->id, of->module->id, added->has_layout, attribute(added, REGISTERS),
                attribute(added, SHARED_BYTES), attribute(added, LOCAL_BYTES)),
         data.data, data.size);
    discard(&data);
    want_lines();
    return of->kernels = added;
}

kernel *find_kernel(word handle, context *in) {
    symbol *found = get(&symbols, handle, 0);
    if (!found || found->module->is_gone || found->module->is_own) return NULL;
    bool is_portable = found->is_kernel && handle == found->handle;
    for (kernel *each = found->kernels; each; each = each->next)
        if (each->context == in) return is_portable || each->function == handle ? each : NULL;
    if (!found->is_kernel && found->kernels) return NULL; /* it is another context's, and the driver will say so */
    return add_kernel(found, in)->function == handle || is_portable ? found->kernels : NULL;
}

void describe_kernel(const word *fields, size_t size) {
    const struct {
        word id, reach, required_block[3], pointer_count;
        pointer pointers[];
    } *given = (const void *)fields;
    kernel *described = kernel_with_id(given->id);
    if (described->is_described || described->module->is_gone || described->context->is_gone) return;
    described->reach = (unsigned)given->reach;
    memcpy(described->required_block, given->required_block, sizeof given->required_block);
    append(&described->pointers, given->pointers, given->pointer_count * sizeof(pointer));
    bool is_pushed = push_context(described->context);
    const char *name = (const char *)(given->pointers + given->pointer_count), *end = (const char *)fields + size;
    for (; name < end; name += strlen(name) + 1) {
        word address = find_variable(described->module, name);
        append(&described->variables, &address, sizeof address);
        if (!address || described->variables.size > MOST_VARIABLES * sizeof address) described->has_layout = false;
    }
    pop_context(is_pushed);
    described->is_described = true;
    check_afresh();
}

int on_get_kernel(const call *called, int variant) {
    int result = pass(called);
    if (result || !settings) return result;
    word handle = *(word *)called->at[0];
    const char *name = (const char *)called->at[2];
    lock();
    const module *in = find_module(called->at[1]);
    symbol *known = get(&symbols, handle, 0);
    if (!known || known->module != in || strcmp(known->name, name)) {
        symbol added = {in, handle, variant & IS_LIBRARY, in ? duplicate(name, strlen(name) + 1) : NULL, NULL};
        if (!in || !in->is_own) expect_a_new_kernel();
        put(&symbols, handle, 0, in ? duplicate(&added, sizeof added) : NULL);
    }
    unlock();
    return result;
}

int on_get_function(const call *called, int variant) {
    int result = on_harmless(called, variant);
    if (result || !settings) return result;
    lock();
    put(&symbols, *(word *)called->at[0], 0, get(&symbols, called->at[1], 0));
    unlock();
    return result;
}
