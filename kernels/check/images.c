/* Cases of the ops on images. */
#include "common/checked.h"
#include "kernels/check/build.h"

enum { STORED_IMAGES = 5 };

static void add_source(CheckCase *c, DType dtype, Fill fill, int64_t count, int64_t elements) {
    case_operand(&c->inputs, layout_dense(dtype, SHAPE(STORED_IMAGES, elements)), fill.kind);
    case_operand(&c->inputs, layout_dense(DTYPE_I32, SHAPE(count)), FILL_BELOW);
    c->inputs.fills[0] = dtype == DTYPE_U8 ? (Fill){FILL_BELOW, BYTE_LEVELS} : fill;
    c->inputs.fills[1].limit = STORED_IMAGES;
}

static void add_warp(CaseList *list, DType dtype, WarpAttributes with, Shape y) {
    CheckCase *c =
        case_add(list, OP_WARP, "%s %dx%d to %s, edge %d%s", dtype_name(dtype), with.height,
                 with.width, shape_text(y).text, (int)with.edge, with.bilinear ? ", bilinear" : "");
    c->attributes.warp = with;
    add_source(c, dtype, (Fill){.kind = FILL_SIGNED}, y.dims[0],
               y.dims[3] * with.height * with.width);
    /* Rounding must not decide which pixel is nearest, or move a far place. */
    const bool whole = !with.bilinear || y.dims[2] > 16;
    case_floats(&c->inputs, SHAPE(y.dims[0], 6), whole ? FILL_TIES : FILL_SIGNED);
    case_floats(&c->outputs, y, FILL_JUNK);
    c->tolerance = 2e-5;
    c->spread = 1;
}

static void add_levels(CaseList *list, DType dtype, int64_t pixels, Shape bins) {
    const int64_t elements = pixels * bins.dims[2];
    for (OpKind kind = OP_HISTOGRAM; kind <= OP_LOOKUP; kind++) {
        CheckCase *c = case_add(list, kind, "%s, %d pixels, bins %s", dtype_name(dtype),
                                (int)pixels, shape_text(bins).text);
        add_source(c, dtype, (Fill){.kind = FILL_EDGES}, bins.dims[0], elements);
        if (kind == OP_LOOKUP) case_floats(&c->inputs, bins, FILL_SIGNED);
        if (kind == OP_HISTOGRAM) case_floats(&c->outputs, bins, FILL_JUNK);
        case_floats(&c->outputs, kind == OP_LOOKUP ? SHAPE(bins.dims[0], elements) : bins,
                    FILL_JUNK);
        c->tolerance = 0;
    }
}

void case_add_images(CaseList *list) {
    static const int64_t channels[] = {3, 1, 4, 6, 2};
    for (int i = 0; i < 4 * COUNT_OF(channels); i++) {
        const WarpAttributes with = {7, 9, (Edge)(i / 4), i / 2 % 2, 1.5F};
        add_warp(list, i % 2 ? DTYPE_U8 : DTYPE_F32, with, SHAPE(4, 6, 11, channels[i % 5]));
    }
    add_warp(list, DTYPE_U8, (WarpAttributes){40, 31, EDGE_REFLECT, 1, 0}, SHAPE(3, 5, 300, 3));
    add_warp(list, DTYPE_F32, (WarpAttributes){1, 1, EDGE_WRAP, 1, 0}, SHAPE(2, 2, 3, 3));
    for (int i = 0; i < 3; i++) {
        add_levels(list, DTYPE_U8, 1001, SHAPE(3, BYTE_LEVELS, channels[i]));
        add_levels(list, DTYPE_F32, 77, SHAPE(2, 1 + 300 * i, channels[i]));
    }
}
