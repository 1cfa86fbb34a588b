/* Convolutions and matrix products by oneDNN.
 *
 * Each op is one primitive on activations as they lie. A filter takes the layout that the primitive
 * prefers, and a second primitive reorders it: in `pack` for a filter that is read, and after the
 * main one for a filter's gradient. In bfloat16, more primitives first round the factors that are
 * not packed into the scratch memory. */
#include <dnnl.h>
#include <dnnl_debug.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/backend.h"

#define DNNL_TRY(call) TRY(onednn_status(call))

enum { MAX_ARGUMENTS = 5 };

typedef struct {
    dnnl_primitive_desc_t description;
    dnnl_primitive_t primitive;
} Primitive;

typedef struct {
    Primitive main, reorder, roundings[2]; /* a rounding for each factor */
    int64_t
        scratchpad_bytes; /* for any of them; a filter's gradient comes after it in the scratch */
    int64_t rounded_offsets[2]; /* in the scratch */
    float relu_cap;
} Prepared;

typedef struct {
    int count;
    dnnl_exec_arg_t items[MAX_ARGUMENTS];
} Arguments;

typedef struct {
    Arguments main, reorder, roundings[2];
} Bound;

/* What is needed only while preparing. */
typedef struct {
    dnnl_engine_t engine;
    dnnl_primitive_attr_t attributes;
    dnnl_memory_desc_t x, weights, any_weights, bias, y;
    dnnl_primitive_desc_t forward;
    bool bfloat16;
} Draft;

Status onednn_status(int code) {
    if (code == dnnl_success) return OK;
    if (code == dnnl_out_of_memory) return status_out_of_memory();
    return status_new(code == dnnl_unimplemented ? STATUS_UNIMPLEMENTED : STATUS_INTERNAL,
                      "oneDNN: %s", dnnl_status2str((dnnl_status_t)code));
}

static dnnl_engine_t engine_of(const Stream *stream) {
    return ((const CpuDevice *)stream->device)->engine;
}

static const_dnnl_memory_desc_t argument_layout(const Primitive *primitive, int role) {
    return dnnl_primitive_desc_query_md(primitive->description, dnnl_query_exec_arg_md, role);
}

static int64_t argument_bytes(const Primitive *primitive, int role) {
    return (int64_t)dnnl_memory_desc_get_size(argument_layout(primitive, role));
}

static Status describe_as(const Layout *layout, dnnl_data_type_t type,
                          dnnl_memory_desc_t *description) {
    dnnl_dims_t dims = {0}, strides = {0};
    for (int i = 0; i < layout->shape.rank; i++) {
        dims[i] = layout->shape.dims[i];
        strides[i] = layout->strides[i];
    }
    return onednn_status(
        dnnl_memory_desc_create_with_strides(description, layout->shape.rank, dims, type, strides));
}

static Status describe(const Layout *layout, dnnl_memory_desc_t *description) {
    return describe_as(layout, dnnl_f32, description);
}

/* Describes a factor as the main primitive takes it. In bfloat16 that is `rounded`, as a primitive
 * of its own makes it from `layout`. `rounding` is NULL for an operand that is no factor. */
static Status describe_factor(const Draft *d, const Layout *layout, const Layout *rounded,
                              Primitive *rounding, dnnl_memory_desc_t *description) {
    if (!d->bfloat16 || !rounding) return describe(layout, description);
    Status status = OK;
    dnnl_memory_desc_t given = NULL;
    TRY(describe(layout, &given));
    TRY(describe_as(rounded, dnnl_bf16, description));
    DNNL_TRY(dnnl_reorder_primitive_desc_create(&rounding->description, given, d->engine,
                                                *description, d->engine, d->attributes));
done:
    dnnl_memory_desc_destroy(given);
    return status;
}

static void add_axis(Layout *layout, int64_t size, int64_t stride) {
    layout->strides[layout->shape.rank] = stride;
    layout->shape.dims[layout->shape.rank++] = size;
}

/* oneDNN lists the axes as (N, C, space...), whatever their order in memory. */
static Status describe_image(const Draft *d, Shape shape, Primitive *rounding,
                             dnnl_memory_desc_t *description) {
    const Layout dense = layout_dense(DTYPE_F32, shape);
    Layout listed = {0};
    add_axis(&listed, shape.dims[0], dense.strides[0]);
    add_axis(&listed, shape.dims[shape.rank - 1], 1);
    for (int i = 1; i < shape.rank - 1; i++) add_axis(&listed, shape.dims[i], dense.strides[i]);
    return describe_factor(d, &listed, &listed, rounding, description);
}

/* And a filter's as ([groups], F / groups, C / groups, window...). */
static Status describe_filter(Shape shape, int groups, bool is_factor, Draft *draft) {
    const Layout dense = layout_dense(DTYPE_F32, shape);
    const int64_t filters = shape.dims[shape.rank - 1];
    Layout listed = {0};
    if (groups > 1) add_axis(&listed, groups, filters / groups);
    add_axis(&listed, filters / groups, 1);
    add_axis(&listed, shape.dims[shape.rank - 2], filters);
    dnnl_dims_t dims = {0};
    for (int i = 0; i < shape.rank - 2; i++) add_axis(&listed, shape.dims[i], dense.strides[i]);
    for (int i = 0; i < listed.shape.rank; i++) dims[i] = listed.shape.dims[i];
    Status status = OK;
    TRY(describe(&listed, &draft->weights));
    DNNL_TRY(dnnl_memory_desc_create_with_tag(&draft->any_weights, listed.shape.rank, dims,
                                              is_factor && draft->bfloat16 ? dnnl_bf16 : dnnl_f32,
                                              dnnl_format_tag_any));
done:
    return status;
}

/* With a stride, the "1x1" kernels for a filter's gradient misplace their copy of channels-last
 * pixels, and write past their scratch memory: github.com/uxlfoundation/oneDNN/issues/6035. */
static Status avoid_strided_1x1(const Window *window, dnnl_primitive_desc_t description) {
    Status status = OK;
    bool strided = false;
    for (int i = 0; i < window->rank; i++) strided |= window->stride[i] > 1;
    while (strided) {
        const char *name = NULL;
        DNNL_TRY(
            dnnl_primitive_desc_query(description, dnnl_query_impl_info_str, 0, (void *)&name));
        if (!strstr(name, "1x1")) break;
        DNNL_TRY(dnnl_primitive_desc_next_impl(description));
    }
done:
    return status;
}

static Status draft_conv(const OpSpec *spec, Draft *d, Prepared *prepared) {
    const ConvAttributes *conv = spec->attributes;
    const Layout *in = spec->inputs, *out = spec->outputs;
    dnnl_dims_t stride = {0}, gaps = {0}, before = {0}, after = {0};
    for (int i = 0; i < conv->window.rank; i++) {
        stride[i] = conv->window.stride[i];
        gaps[i] = conv->window.dilation[i] - 1;
        before[i] = conv->window.pad_before[i];
        after[i] = conv->window.pad_after[i];
    }
    const bool to_input = spec->kind == OP_CONV_GRAD_INPUT;
    const bool to_filter = spec->kind == OP_CONV_GRAD_FILTER;
    const dnnl_alg_kind_t direct = dnnl_convolution_direct;
    dnnl_primitive_desc_t *main = &prepared->main.description;
    Status status = OK;
    Primitive *first = &prepared->roundings[0], *second = &prepared->roundings[1];
    TRY(describe_image(d, (to_input ? out : in)->shape, to_input ? NULL : first, &d->x));
    TRY(describe_image(d,
                       (to_input    ? in
                        : to_filter ? in + 1
                                    : out)
                           ->shape,
                       to_input    ? first
                       : to_filter ? second
                                   : NULL,
                       &d->y));
    TRY(describe_filter((to_filter ? out : in + 1)->shape, conv->groups, !to_filter, d));
    if (spec->input_count == 3) TRY(describe(&in[2], &d->bias));
    /* A gradient in bfloat16 has types that no forward convolution has, and needs none as a hint.
     */
    if (spec->kind == OP_CONV || !d->bfloat16)
        DNNL_TRY(dnnl_convolution_forward_primitive_desc_create(
            spec->kind == OP_CONV ? main : &d->forward, d->engine, dnnl_forward_training, direct,
            d->x, d->any_weights, d->bias, d->y, stride, gaps, before, after, d->attributes));
    if (to_input)
        DNNL_TRY(dnnl_convolution_backward_data_primitive_desc_create(
            main, d->engine, direct, d->x, d->any_weights, d->y, stride, gaps, before, after,
            d->forward, d->attributes));
    if (to_filter)
        DNNL_TRY(dnnl_convolution_backward_weights_primitive_desc_create(
            main, d->engine, direct, d->x, d->any_weights, NULL, d->y, stride, gaps, before, after,
            d->forward, d->attributes));
    if (to_filter) TRY(avoid_strided_1x1(&conv->window, *main));
    const_dnnl_memory_desc_t own =
        argument_layout(&prepared->main, to_filter ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS);
    DNNL_TRY(dnnl_reorder_primitive_desc_create(
        &prepared->reorder.description, to_filter ? own : d->weights, d->engine,
        to_filter ? d->weights : own, d->engine, d->attributes));
    if (spec->kind == OP_CONV) prepared->relu_cap = conv->activation.relu_cap;
done:
    return status;
}

static Status describe_matrix(const Draft *d, const Layout *batch, Primitive *rounding,
                              dnnl_memory_desc_t *description) {
    Layout matrix = {0};
    for (int i = 1; i < 3; i++) add_axis(&matrix, batch->shape.dims[i], batch->strides[i]);
    const Layout dense = layout_dense(DTYPE_F32, matrix.shape);
    return describe_factor(d, &matrix, &dense, rounding, description);
}

static Status draft_matmul(const OpSpec *spec, Draft *d, Prepared *prepared) {
    const Layout row = layout_dense(DTYPE_F32, SHAPE(1, spec->outputs[0].shape.dims[2]));
    const dnnl_dims_t dims = {spec->inputs[1].shape.dims[1], spec->inputs[1].shape.dims[2]};
    Status status = OK;
    TRY(describe_matrix(d, &spec->inputs[0], &prepared->roundings[0], &d->x));
    TRY(describe_matrix(d, &spec->inputs[1], NULL, &d->weights));
    TRY(describe_matrix(d, &spec->outputs[0], NULL, &d->y));
    if (spec->input_count == 3) TRY(describe(&row, &d->bias));
    if (d->bfloat16)
        DNNL_TRY(dnnl_memory_desc_create_with_tag(&d->any_weights, 2, dims, dnnl_bf16,
                                                  dnnl_format_tag_any));
    DNNL_TRY(dnnl_matmul_primitive_desc_create(&prepared->main.description, d->engine, d->x,
                                               d->bfloat16 ? d->any_weights : d->weights, d->bias,
                                               d->y, d->attributes));
    if (d->bfloat16)
        DNNL_TRY(dnnl_reorder_primitive_desc_create(
            &prepared->reorder.description, d->weights, d->engine,
            argument_layout(&prepared->main, DNNL_ARG_WEIGHTS), d->engine, d->attributes));
    prepared->relu_cap = ((const Activation *)spec->attributes)->relu_cap;
done:
    return status;
}

static Status create_primitive(Prepared *prepared, Primitive *primitive) {
    if (!primitive->description) return OK;
    const int64_t bytes = argument_bytes(primitive, DNNL_ARG_SCRATCHPAD);
    prepared->scratchpad_bytes =
        max_i64(prepared->scratchpad_bytes, round_up(bytes, DEVICE_ALIGNMENT));
    return onednn_status(dnnl_primitive_create(&primitive->primitive, primitive->description));
}

static Status prepare(Stream *stream, Kernel *kernel) {
    const OpKind kind = kernel->spec.kind;
    Status status = OK;
    Draft draft = {.engine = engine_of(stream), .bfloat16 = kernel->impl == &onednn_bfloat16};
    Prepared *prepared = kernel->prepared = calloc(1, sizeof *prepared);
    TRY(allocated(prepared));
    DNNL_TRY(dnnl_primitive_attr_create(&draft.attributes));
    DNNL_TRY(dnnl_primitive_attr_set_scratchpad_mode(draft.attributes, dnnl_scratchpad_mode_user));
    DNNL_TRY(dnnl_primitive_attr_set_fpmath_mode(draft.attributes, dnnl_fpmath_mode_strict));
    DNNL_TRY(dnnl_primitive_attr_set_deterministic(draft.attributes, 1));
    TRY((kind == OP_MATMUL ? draft_matmul : draft_conv)(&kernel->spec, &draft, prepared));
    TRY(create_primitive(prepared, &prepared->main));
    TRY(create_primitive(prepared, &prepared->reorder));
    for (int i = 0; i < 2; i++) TRY(create_primitive(prepared, &prepared->roundings[i]));
    kernel->scratch_bytes = prepared->scratchpad_bytes;
    if (kind == OP_CONV_GRAD_FILTER)
        kernel->scratch_bytes += argument_bytes(&prepared->main, DNNL_ARG_DIFF_WEIGHTS);
    else if (prepared->reorder.primitive)
        kernel->packed_bytes = argument_bytes(&prepared->main, DNNL_ARG_WEIGHTS);
    for (int i = 0; i < 2 && prepared->roundings[i].primitive; i++) {
        prepared->rounded_offsets[i] = round_up(kernel->scratch_bytes, DEVICE_ALIGNMENT);
        kernel->scratch_bytes =
            prepared->rounded_offsets[i] + argument_bytes(&prepared->roundings[i], DNNL_ARG_TO);
    }
done:
    dnnl_primitive_desc_destroy(draft.forward);
    dnnl_memory_desc_t layouts[] = {draft.x, draft.weights, draft.any_weights, draft.bias, draft.y};
    for (int i = 0; i < COUNT_OF(layouts); i++) dnnl_memory_desc_destroy(layouts[i]);
    dnnl_primitive_attr_destroy(draft.attributes);
    return status;
}

static void destroy(Kernel *kernel) {
    Prepared *prepared = kernel->prepared;
    if (!prepared) return;
    const Primitive all[] = {prepared->main, prepared->reorder, prepared->roundings[0],
                             prepared->roundings[1]};
    for (int i = 0; i < COUNT_OF(all); i++) {
        dnnl_primitive_destroy(all[i].primitive);
        dnnl_primitive_desc_destroy(all[i].description);
    }
    free(prepared);
}

typedef struct {
    int role;
    void *memory;
} Operand;

/* Leaves out the operands that the primitive does not have. */
static Status bind_operands(Stream *stream, const Primitive *primitive,
                            const Operand operands[MAX_ARGUMENTS], Arguments *arguments) {
    Status status = OK;
    for (int i = 0; i < MAX_ARGUMENTS && primitive->primitive; i++) {
        const int role = operands[i].role;
        if (!role || argument_bytes(primitive, role) == 0) continue;
        dnnl_memory_t memory = NULL;
        DNNL_TRY(dnnl_memory_create(&memory, argument_layout(primitive, role), engine_of(stream),
                                    operands[i].memory));
        arguments->items[arguments->count++] = (dnnl_exec_arg_t){role, memory};
    }
done:
    return status;
}

static Status bind(Stream *stream, Call *call) {
    const Prepared *prepared = call->kernel->prepared;
    const OpSpec *spec = &call->kernel->spec;
    void *const *in = call->inputs, *out = call->outputs[0];
    Operand main[MAX_ARGUMENTS] = {
        {DNNL_ARG_SCRATCHPAD, call->scratch},
        {DNNL_ARG_SRC, in[0]},
        {DNNL_ARG_WEIGHTS, call->kernel->packed_bytes ? call->packed : in[1]},
        {DNNL_ARG_DST, out},
    };
    Operand reorder[MAX_ARGUMENTS] = {main[0], {DNNL_ARG_FROM, in[1]}, {DNNL_ARG_TO, call->packed}};
    if (spec->input_count == 3) main[4] = (Operand){DNNL_ARG_BIAS, in[2]};
    if (spec->kind == OP_CONV_GRAD_INPUT) {
        main[1].role = DNNL_ARG_DIFF_DST;
        main[3].role = DNNL_ARG_DIFF_SRC;
    } else if (spec->kind == OP_CONV_GRAD_FILTER) {
        main[2] = (Operand){DNNL_ARG_DIFF_DST, in[1]};
        main[3].role = DNNL_ARG_DIFF_WEIGHTS;
        main[3].memory = reorder[1].memory = (char *)call->scratch + prepared->scratchpad_bytes;
        reorder[2].memory = out;
    }
    Status status = OK;
    Bound *bound = call->bound = calloc(1, sizeof *bound);
    TRY(allocated(bound));
    for (int i = 0; i < 2 && prepared->roundings[i].primitive; i++) {
        main[1 + i].memory = (char *)call->scratch + prepared->rounded_offsets[i];
        const Operand rounding[MAX_ARGUMENTS] = {
            main[0], {DNNL_ARG_FROM, in[i]}, {DNNL_ARG_TO, main[1 + i].memory}};
        TRY(bind_operands(stream, &prepared->roundings[i], rounding, &bound->roundings[i]));
    }
    TRY(bind_operands(stream, &prepared->main, main, &bound->main));
    TRY(bind_operands(stream, &prepared->reorder, reorder, &bound->reorder));
done:
    return status;
}

static void unbind(Call *call) {
    Bound *bound = call->bound;
    if (!bound) return;
    const Arguments all[] = {bound->main, bound->reorder, bound->roundings[0], bound->roundings[1]};
    for (int k = 0; k < COUNT_OF(all); k++)
        for (int i = 0; i < all[k].count; i++) dnnl_memory_destroy(all[k].items[i].memory);
    free(bound);
    call->bound = NULL;
}

static Status execute(Stream *stream, const Primitive *primitive, const Arguments *arguments) {
    return onednn_status(dnnl_primitive_execute(primitive->primitive, ((CpuStream *)stream)->queue,
                                                arguments->count, arguments->items));
}

static Status reorder_filter(Stream *stream, const Call *call) {
    const Prepared *prepared = call->kernel->prepared;
    return execute(stream, &prepared->reorder, &((const Bound *)call->bound)->reorder);
}

/* oneDNN's own ReLU need not keep a NaN, and losing one would hide a diverged model. */
static void activate(const void *context, Part part) {
    const Call *call = context;
    const float cap = ((const Prepared *)call->kernel->prepared)->relu_cap;
    const Range range = part_range(part, shape_elements(call->kernel->spec.outputs[0].shape));
    float *y = call->outputs[0];
#pragma omp simd
    for (int64_t i = range.begin; i < range.end; i++) y[i] = math_relu(y[i], cap);
}

static Status launch(Stream *stream, const Call *call) {
    const Kernel *kernel = call->kernel;
    const Prepared *prepared = kernel->prepared;
    Status status = OK;
    const Bound *bound = call->bound;
    for (int i = 0; i < 2 && prepared->roundings[i].primitive; i++)
        TRY(execute(stream, &prepared->roundings[i], &bound->roundings[i]));
    TRY(execute(stream, &prepared->main, &bound->main));
    if (kernel->spec.kind == OP_CONV_GRAD_FILTER) TRY(reorder_filter(stream, call));
    if (prepared->relu_cap != 0)
        cpu_parallel(cpu_parts(kernel, shape_elements(kernel->spec.outputs[0].shape)), activate,
                     call);
done:
    return status;
}

static bool is_one_product(const Device *device, const OpSpec *spec) {
    (void)device;
    return spec->outputs[0].shape.dims[0] == 1;
}

/* It takes the instructions for it, and enough products for each element to repay the rounding. */
static bool gains_from_bfloat16(const Device *device, const OpSpec *spec) {
    const dnnl_cpu_isa_t needed = dnnl_cpu_isa_avx512_core_bf16;
    if (!spec->bfloat16 || (dnnl_get_effective_cpu_isa() & needed) != needed) return false;
    const Shape weights =
        (spec->kind == OP_CONV_GRAD_FILTER ? spec->outputs : spec->inputs + 1)->shape;
    const int64_t least = min_i64(weights.dims[weights.rank - 1], weights.dims[weights.rank - 2]);
    return least >= 16 && (spec->kind != OP_MATMUL || is_one_product(device, spec));
}

#define COMMON                                                                                     \
    .prepare = prepare, .bind = bind, .launch = launch, .unbind = unbind, .destroy = destroy

const KernelImpl onednn_matmul = {"oneDNN matmul", .supports = is_one_product, COMMON};
const KernelImpl onednn_conv = {"oneDNN conv", .pack = reorder_filter, COMMON};
const KernelImpl onednn_conv_grad_input = {"oneDNN conv_grad_input", .pack = reorder_filter,
                                           COMMON};
const KernelImpl onednn_conv_grad_filter = {"oneDNN conv_grad_filter", COMMON};
const KernelImpl onednn_bfloat16 = {"oneDNN bfloat16", .supports = gains_from_bfloat16,
                                    .pack = reorder_filter, COMMON};
