/* Convolutions. The variant is the number of spatial axes. */
#include <inttypes.h>

#include "engine/layers/layer.h"

static Window read_window(Call *c, Shape input, bool may_be_causal) {
    Window w = {.rank = c->variant};
    bool strided = false, dilated = false;
    for (int i = 0; i < w.rank; i++) w.size[i] = w.stride[i] = w.dilation[i] = 1;
    if (!config_sizes(c->config, "kernel_size", w.rank, w.size))
        config_problem(c->config, "kernel_size", "is required");
    config_sizes(c->config, "strides", w.rank, w.stride);
    config_sizes(c->config, "dilation_rate", w.rank, w.dilation);
    for (int i = 0; i < w.rank; i++) {
        strided = strided || w.stride[i] > 1;
        dilated = dilated || w.dilation[i] > 1;
    }
    if (strided && dilated)
        config_problem(c->config, "strides", "must be 1 where dilation_rate is not");
    layer_pad_window(c, &w, input, may_be_causal);
    return w;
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
    const Window window = read_window(c, shape, c->variant == 1);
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

static Value *depthwise_convolution(Call *c) {
    Shape shape;
    Value *x = layer_image(c, c->variant, &shape);
    const Window window = read_window(c, shape, false);
    const int64_t channels = min_i64(shape.dims[shape.rank - 1], INT32_MAX);
    const int64_t multiplier = config_size(c->config, "depth_multiplier", 1);
    Value *kernel =
        layer_weight(c, "depthwise", filter_shape(&window, channels, multiplier), "glorot_uniform");
    kernel = graph_reshape(c->g, kernel, filter_shape(&window, 1, channels * multiplier));
    return finish(c, graph_conv(c->g, x, kernel, window, (int)channels), channels * multiplier);
}

static const LayerClass classes[] = {
    {"Conv1D", convolution, 0, 1},
    {"Conv2D", convolution, 0, 2},
    {"Conv3D", convolution, 0, 3},
    {"DepthwiseConv1D", depthwise_convolution, 0, 1},
    {"DepthwiseConv2D", depthwise_convolution, 0, 2},
};

const LayerFamily convolution_layers = LAYER_FAMILY("Convolution", classes);
