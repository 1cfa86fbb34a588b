/* Convolutions. The variant is the number of spatial axes. */
#include <inttypes.h>

#include "engine/layers/layer.h"

/* All but its padding. */
static Window read_window(Call *c) {
    Window w = {.rank = c->variant};
    for (int i = 0; i < w.rank; i++) w.size[i] = w.stride[i] = w.dilation[i] = 1;
    if (!config_sizes(c->config, "kernel_size", w.rank, w.size))
        config_problem(c->config, "kernel_size", "is required");
    config_sizes(c->config, "strides", w.rank, w.stride);
    config_sizes(c->config, "dilation_rate", w.rank, w.dilation);
    return w;
}

/* Keras allows both only in depthwise and separable convolutions. */
static void refuse_stride_with_dilation(Call *c, const Window *w) {
    bool strided = false, dilated = false;
    for (int i = 0; i < w->rank; i++) {
        strided = strided || w->stride[i] > 1;
        dilated = dilated || w->dilation[i] > 1;
    }
    if (strided && dilated)
        config_problem(c->config, "strides", "must be 1 where dilation_rate is not");
}

static Shape filter_shape(const Window *window, int64_t inputs, int64_t outputs) {
    Shape shape = {0};
    for (int i = 0; i < window->rank; i++) shape.dims[shape.rank++] = window->size[i];
    shape.dims[shape.rank++] = inputs;
    shape.dims[shape.rank++] = outputs;
    return shape;
}

static Value *finish(Call *c, Value *y, int64_t channels) {
    y = layer_restore_channels(c, layer_add_bias(c, y, channels));
    return layer_activate(c, "activation", "linear", y);
}

static Value *convolution(Call *c) {
    Shape shape;
    Value *x = layer_image(c, c->variant, &shape);
    Window window = read_window(c);
    refuse_stride_with_dilation(c, &window);
    layer_pad_window(c, &window, shape, c->variant == 1);
    const int64_t channels = shape.dims[shape.rank - 1];
    const int64_t filters = config_size(c->config, "filters", REQUIRED);
    const int64_t groups = config_size(c->config, "groups", 1);
    if (filters % groups) config_problem(c->config, "groups", "must divide filters");
    if (channels % groups)
        graph_fail(c->g, "%" PRId64 " groups do not divide the input's %" PRId64 " channels",
                   groups, channels);
    Value *kernel = layer_weight(c, "kernel", filter_shape(&window, channels / groups, filters),
                                 "glorot_uniform");
    return finish(c, graph_conv(c->g, x, kernel, window, (int)groups), filters);
}

/* Before its bias. */
static Value *depthwise(Call *c, int64_t *outputs) {
    Shape shape;
    Value *x = layer_image(c, c->variant, &shape);
    Window window = read_window(c);
    layer_pad_window(c, &window, shape, false);
    const int64_t channels = min_i64(shape.dims[shape.rank - 1], INT32_MAX);
    const int64_t multiplier = config_size(c->config, "depth_multiplier", 1);
    *outputs = channels * multiplier;
    Value *kernel =
        layer_weight(c, "depthwise", filter_shape(&window, channels, multiplier), "glorot_uniform");
    kernel = graph_reshape(c->g, kernel, filter_shape(&window, 1, *outputs));
    return graph_conv(c->g, x, kernel, window, (int)channels);
}

static Value *depthwise_convolution(Call *c) {
    int64_t channels;
    Value *y = depthwise(c, &channels);
    return finish(c, y, channels);
}

static Value *separable_convolution(Call *c) {
    int64_t channels;
    Value *x = depthwise(c, &channels);
    const Window point = {
        .rank = c->variant, .size = {1, 1, 1}, .stride = {1, 1, 1}, .dilation = {1, 1, 1}};
    const int64_t filters = config_size(c->config, "filters", REQUIRED);
    Value *kernel =
        layer_weight(c, "pointwise", filter_shape(&point, channels, filters), "glorot_uniform");
    return finish(c, graph_conv(c->g, x, kernel, point, 1), filters);
}

/* Pads the window of the convolution that is transposed, and turns `shape` into that one's input.
 * The windows of all positions reach over (size - 1) * stride + span cells, and `cut` of those are
 * padding. A negative cut adds cells at the end, which get only the bias. */
static void pad_transposed(Call *c, Window *w, Shape *shape) {
    const bool same = config_choice(c->config, "padding", "valid same") == 1;
    int32_t extra[3] = {0};
    const bool has_extra = config_ints(c->config, "output_padding", w->rank, 0, extra);
    for (int i = 0; i < w->rank; i++) {
        const int64_t stride = w->stride[i], span = (int64_t)(w->size[i] - 1) * w->dilation[i] + 1;
        if (extra[i] >= stride) {
            config_problem(c->config, "output_padding", "must be less than strides");
            return;
        }
        if (span > INT32_MAX) graph_fail(c->g, "a window of %" PRId64 " is too large", span);
        const int64_t cut = has_extra ? (same ? span / 2 * 2 : 0) - extra[i]
                            : same    ? span - stride
                                      : min_i64(span - stride, 0);
        w->pad_before[i] = (int32_t)(max_i64(cut, 0) / 2);
        w->pad_after[i] = (int32_t)(max_i64(cut, 0) - w->pad_before[i]);
        shape->dims[i + 1] = (shape->dims[i + 1] - 1) * stride + (span - cut);
    }
}

static Value *transposed_convolution(Call *c) {
    Shape shape;
    Value *x = layer_image(c, c->variant, &shape);
    Window window = read_window(c);
    refuse_stride_with_dilation(c, &window);
    pad_transposed(c, &window, &shape);
    const int64_t filters = config_size(c->config, "filters", REQUIRED);
    Value *kernel = layer_weight(
        c, "kernel", filter_shape(&window, filters, shape.dims[shape.rank - 1]), "glorot_uniform");
    shape.dims[shape.rank - 1] = filters;
    return finish(c, graph_conv_transpose(c->g, x, kernel, window, 1, shape), filters);
}

static const LayerClass classes[] = {
    {"Conv1D", convolution, 0, 1},
    {"Conv2D", convolution, 0, 2},
    {"Conv3D", convolution, 0, 3},
    {"DepthwiseConv1D", depthwise_convolution, 0, 1},
    {"DepthwiseConv2D", depthwise_convolution, 0, 2},
    {"SeparableConv1D", separable_convolution, 0, 1},
    {"SeparableConv2D", separable_convolution, 0, 2},
    {"Conv1DTranspose", transposed_convolution, 0, 1},
    {"Conv2DTranspose", transposed_convolution, 0, 2},
    {"Conv3DTranspose", transposed_convolution, 0, 3},
};

const LayerFamily convolution_layers = LAYER_FAMILY("Convolution", classes);
