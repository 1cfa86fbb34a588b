#include "kernels/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/checked.h"

static const struct {
    const char *name;
    int size;
    bool is_float;
} dtypes[] = {
    [DTYPE_F32] = {"float32", 4, true},  [DTYPE_I32] = {"int32", 4, false},
    [DTYPE_F64] = {"float64", 8, true},  [DTYPE_F16] = {"float16", 2, true},
    [DTYPE_I8] = {"int8", 1, false},     [DTYPE_I16] = {"int16", 2, false},
    [DTYPE_I64] = {"int64", 8, false},   [DTYPE_U8] = {"uint8", 1, false},
    [DTYPE_U16] = {"uint16", 2, false},  [DTYPE_U32] = {"uint32", 4, false},
    [DTYPE_U64] = {"uint64", 8, false},  [DTYPE_BOOL] = {"bool", 1, false},
    [DTYPE_INDEX] = {"index", 0, false}, [DTYPE_STRING] = {"string", 16, false},
};

int dtype_size(DType dtype) {
    return dtypes[dtype].size;
}

bool dtype_is_float(DType dtype) {
    return dtypes[dtype].is_float;
}

const char *dtype_name(DType dtype) {
    return dtypes[dtype].name;
}

bool dtype_from_name(const char *name, DType *dtype) {
    for (int i = 0; i < DTYPE_INDEX; i++) {
        if (strcmp(name, dtypes[i].name) != 0) continue;
        *dtype = (DType)i;
        return true;
    }
    return false;
}

bool shape_equal(Shape a, Shape b) {
    return a.rank == b.rank && memcmp(a.dims, b.dims, (size_t)a.rank * sizeof *a.dims) == 0;
}

bool shape_checked_bytes(Shape shape, DType dtype, int64_t *bytes) {
    /* An axis of size 0 must not hide an overflow among the others, which strides would meet. */
    int64_t extent = max_i64(dtype_size(dtype), 1);
    for (int i = 0; i < shape.rank; i++)
        if (shape.dims[i] < 0 || !checked_mul(extent, max_i64(shape.dims[i], 1), &extent))
            return false;
    *bytes = shape_elements(shape) * dtype_size(dtype);
    return true;
}

int64_t shape_elements(Shape shape) {
    int64_t elements = 1;
    for (int i = 0; i < shape.rank; i++) elements *= shape.dims[i];
    return elements;
}

ShapeText shape_text(Shape shape) {
    ShapeText out = {"("};
    size_t length = 1;
    for (int i = 0; i < shape.rank; i++) {
        char size[21] = "None";
        if (shape.dims[i] >= 0) snprintf(size, sizeof size, "%" PRId64, shape.dims[i]);
        length += (size_t)snprintf(out.text + length, sizeof out.text - length, "%s%s",
                                   i ? ", " : "", size);
    }
    snprintf(out.text + length, sizeof out.text - length, shape.rank == 1 ? ",)" : ")");
    return out;
}

Layout layout_dense(DType dtype, Shape shape) {
    Layout layout = {.dtype = dtype, .shape = shape};
    int64_t stride = 1;
    for (int i = shape.rank - 1; i >= 0; i--) {
        layout.strides[i] = stride;
        stride *= shape.dims[i];
    }
    return layout;
}

bool layout_is_dense(const Layout *layout) {
    Layout simple = *layout;
    layouts_simplify(&simple, 1);
    return simple.shape.rank == 1 && (simple.strides[0] == 1 || simple.shape.dims[0] == 1);
}

bool layout_reshape(const Layout *layout, Shape shape, Layout *reshaped) {
    /* After merging, every new axis must lie within one old axis. */
    Layout old = *layout;
    layouts_simplify(&old, 1);
    Layout out = {.dtype = old.dtype, .shape = shape};
    int axis = old.shape.rank - 1;
    int64_t covered = 1; /* of the old axis, by the new axes so far */
    for (int i = shape.rank - 1; i >= 0; i--) {
        if (covered == old.shape.dims[axis] && axis > 0) {
            axis--;
            covered = 1;
        }
        out.strides[i] = old.strides[axis] * covered;
        covered *= shape.dims[i];
        if (covered == 0 || old.shape.dims[axis] % covered != 0) return false;
    }
    *reshaped = out;
    return true;
}

void layouts_simplify(Layout *layouts, int count) {
    const Shape shape = layouts[0].shape;
    Shape simple = {0};
    for (int i = 0; i < shape.rank; i++) {
        if (shape.dims[i] == 1) continue;
        bool merges = simple.rank > 0;
        for (int k = 0; merges && k < count; k++)
            merges = layouts[k].strides[simple.rank - 1] == layouts[k].strides[i] * shape.dims[i];
        if (!merges) simple.dims[simple.rank++] = 1;
        simple.dims[simple.rank - 1] *= shape.dims[i];
        for (int k = 0; k < count; k++) layouts[k].strides[simple.rank - 1] = layouts[k].strides[i];
    }
    for (int k = 0; k < count; k++) {
        for (int i = simple.rank; i < MAX_RANK; i++) layouts[k].strides[i] = 0;
        layouts[k].shape = simple.rank ? simple : SHAPE(1);
    }
}
