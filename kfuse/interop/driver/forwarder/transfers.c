/* Fills and copies within a device become entries. Neither makes the host wait, whichever call asks for it.
 *
 * Their arguments are the target and the source. All else is in the shape: the grid is the low and the high half of the
 * width in bytes and then the height, the block is the two pitches and the value, and the shared bytes are its size.
 */
#include "forwarder.h"

enum { LARGEST_UPLOAD = 256 << 20 };

/* The driver's CUDA_MEMCPY2D. */
typedef struct {
    struct side {
        word x, y;
        uint32_t kind;
        word host, device, array, pitch;
    } source, target;
    word width, height;
} copy_2d;

static bool is_on_device(const context *in, word start, word pitch, word width, word height) {
    const allocation *found = find_allocation(start);
    if (!found || found->context != in || found->is_shared || found->is_freed) return false;
    if (!width || !height || (height > 1 && (width > pitch || (pitch | height) > INT32_MAX))) return false;
    return width <= found->stop - start && (height - 1) * pitch <= found->stop - start - width;
}

static bool enter_transfer(any_entry *made, shape its, word target, word source, word width, word height) {
    its.grid[0] = (uint32_t)width, its.grid[1] = (uint32_t)(width >> 32), its.grid[2] = (uint32_t)height;
    if (height == 1) its.block[0] = its.block[1] = 0;
    made->entry.shape = its, made->entry.size = 2 * sizeof(word), made->entry.time = 0;
    made->entry.arguments[0] = target, made->entry.arguments[1] = source;
    return true;
}

bool enter_fill(any_entry *made, const context *in, word target, word pitch, word value, word element, word width,
                word height) {
    if (width >> 48 || (target | (height > 1 ? pitch : 0)) % element) return false;
    shape its = {FILL, {0}, {(uint32_t)pitch, 0, (uint32_t)(value & ((1ull << 8 * element) - 1))}, (uint32_t)element};
    return is_on_device(in, target, pitch, width * element, height) &&
           enter_transfer(made, its, target, 0, width * element, height);
}

bool enter_copy(any_entry *made, const context *in, word target, word target_pitch, word source, word source_pitch,
                word width, word height) {
    if (!is_on_device(in, target, target_pitch, width, height) ||
        !is_on_device(in, source, source_pitch, width, height))
        return false;
    bool overlaps =
        target < source + (height - 1) * source_pitch + width && source < target + (height - 1) * target_pitch + width;
    shape its = {COPY, {0}, {(uint32_t)target_pitch, (uint32_t)source_pitch, 0}, 0};
    return !overlaps && enter_transfer(made, its, target, source, width, height);
}

int run_transfer(const entry *each, word stream) {
    static const int FILLS[][2] = {[1] = {INDEX_cuMemsetD8Async, INDEX_cuMemsetD2D8Async},
                                   [2] = {INDEX_cuMemsetD16Async, INDEX_cuMemsetD2D16Async},
                                   [4] = {INDEX_cuMemsetD32Async, INDEX_cuMemsetD2D32Async}};
    const shape *its = &each->shape;
    word target = each->arguments[0], source = each->arguments[1], element = its->shared_bytes, value = its->block[2];
    word width = its->grid[0] | (word)its->grid[1] << 32, height = its->grid[2];
    if (its->kernel == FILL && height == 1)
        return pass(&(call){FILLS[element][0], {target, value, width / element, stream}, {0}});
    if (its->kernel == FILL)
        return pass(&(call){FILLS[element][1], {target, its->block[0], value, width / element, height, stream}, {0}});
    if (height == 1) return DRIVER(cuMemcpyDtoDAsync_v2, target, source, width, stream);
    copy_2d rows = {{.kind = DEVICE, .device = source, .pitch = its->block[1]},
                    {.kind = DEVICE, .device = target, .pitch = its->block[0]},
                    width,
                    height};
    return DRIVER(cuMemcpy2DAsync_v2, &rows, stream);
}

/* Lock, and return the lane of a call whose stream, if it has one, is the argument at `position`. */
static lane *lock_lane(const call *called, int variant, int position) {
    lock();
    return settings ? find_lane(stream_of(called, variant & IS_ASYNC ? called->at[position] : 0)) : NULL;
}

static int pass_on(const call *called, int variant, int position) {
    bool is_one_streams = variant & IS_ASYNC && !has_several_contexts(); /* or else it may be in order with two GPUs */
    unlock();
    return is_one_streams ? on_stream_work(called, position) : on_unknown(called, 0);
}

/* The low bits of the variant are the size of an element. */
int on_fill(const call *called, int variant) {
    const word *at = called->at;
    any_entry made;
    int position = variant & IS_2D ? 5 : 3;
    word element = variant & 7;
    lane *on = lock_lane(called, variant, position);
    bool is_entered =
        on && (variant & IS_2D ? enter_fill(&made, on->context, at[0], at[1], at[2], element, at[3], at[4])
                               : enter_fill(&made, on->context, at[0], 0, at[1], element, at[2], 1));
    return is_entered ? dispatch(called, on, &made.entry, true, NULL) : pass_on(called, variant, position);
}

/* Where plans are waited for, an upload need not submit: it goes ahead of the launches that are held, or if they may
 * use its target, into a temporary that is copied in its turn. */
static bool upload_ahead(const call *called, int variant, const lane *its_lane, int *result) {
    any_entry made;
    word target = called->at[0], size = called->at[2], staged = 0;
    lane *on = sole_holder();
    const allocation *source = find_allocation(called->at[1]);
    if (!on || (source ? !source->is_shared : !(variant & FROM_HOST))) return false;
    if (variant & IS_ASYNC ? on != its_lane : its_lane->stream != LEGACY_STREAM) return false;
    if (!is_on_device(on->context, target, 0, size, 1)) return false;
    if (variant & IS_ASYNC) note_work(on, VISIBLE); /* which submits, if a wait has been put off */
    else wait_for_submitted_work();
    call upload = *called;
    if (on->count && may_use(on, find_allocation(target))) {
        if (on->freed_bytes + size > LARGEST_UPLOAD || !may_wait_for_the_gpu(on)) return false; /* as its free will */
        if (DRIVER(cuMemAlloc_v2, &staged, size)) return false;
        add_allocation(upload.at[0] = staged, size, false, NULL, "");
    }
    *result = pass(&upload);
    if (!(variant & IS_ASYNC)) put_off_wait(on, false);
    if (staged && !*result && enter_copy(&made, on->context, target, 0, staged, 0, size, 1))
        made.entry.time = stamp(), hold(on, &made.entry);
    if (staged) hold_free_of(on, find_allocation(staged), false);
    return true;
}

int on_copy(const call *called, int variant) {
    const word *at = called->at;
    any_entry made;
    int result;
    lane *on = lock_lane(called, variant, 3);
    if (on && !(variant & FROM_HOST) && enter_copy(&made, on->context, at[0], 0, at[1], 0, at[2], 1))
        return dispatch(called, on, &made.entry, true, NULL);
    if (!on || !upload_ahead(called, variant, on, &result)) return pass_on(called, variant, 3);
    unlock();
    return with_deferred_error(result);
}

static word start_of(const struct side *side) {
    return side->kind == DEVICE || side->kind == UNIFIED ? side->device + side->y * side->pitch + side->x : 0;
}

int on_copy_2d(const call *called, int variant) {
    const copy_2d *rows = (const copy_2d *)called->at[0];
    any_entry made;
    lane *on = lock_lane(called, variant, 1);
    bool is_entered = on && rows && rows->target.x + rows->width <= rows->target.pitch &&
                      rows->source.x + rows->width <= rows->source.pitch &&
                      enter_copy(&made, on->context, start_of(&rows->target), rows->target.pitch,
                                 start_of(&rows->source), rows->source.pitch, rows->width, rows->height);
    return is_entered ? dispatch(called, on, &made.entry, true, NULL) : pass_on(called, variant, 1);
}
