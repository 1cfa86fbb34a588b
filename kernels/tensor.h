/* Element types, shapes and strides. Plain values, with no owner. */
#ifndef KERNELS_TENSOR_H
#define KERNELS_TENSOR_H

#include <stdbool.h>
#include <stdint.h>

enum { MAX_RANK = 8 };

/* Arithmetic is in F32 and I32. The others are how data is stored. Files hold the names. */
typedef enum {
    DTYPE_F32,
    DTYPE_I32,
    DTYPE_F64,
    DTYPE_F16,
    DTYPE_I8,
    DTYPE_I16,
    DTYPE_I64,
    DTYPE_U8,
    DTYPE_U16,
    DTYPE_U32,
    DTYPE_U64,
    DTYPE_BOOL,
    /* Has no memory: an element is its own offset, as an I32. Strides then spell any linear
     * function of the position, which is how programs number their elements. */
    DTYPE_INDEX,
    DTYPE_STRING, /* never reaches a kernel; see engine/data/strings.h */
} DType;

int dtype_size(DType dtype);
bool dtype_is_float(DType dtype);
const char *dtype_name(DType dtype);                  /* NumPy's: "float32" */
bool dtype_from_name(const char *name, DType *dtype); /* of numbers only */

typedef struct {
    int rank;
    int64_t dims[MAX_RANK]; /* zero past `rank` */
} Shape;

#define SHAPE(...) ((Shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
#define SCALAR ((Shape){0, {0}})

bool shape_equal(Shape a, Shape b);

/* The bytes of a shape that came from a client: false if a size is negative or it overflows. */
bool shape_checked_bytes(Shape shape, DType dtype, int64_t *bytes);

int64_t shape_elements(Shape shape);

/* For messages, in Python's form, with None for a negative size: shape_text(s).text. */
typedef struct {
    char text[MAX_RANK * 22 + 4];
} ShapeText;
ShapeText shape_text(Shape shape);

/* Where a tensor's elements lie, counted from its first. A stride is in elements, is 0 along a
 * broadcast axis, and may be negative. */
typedef struct {
    DType dtype;
    Shape shape;
    int64_t strides[MAX_RANK];
} Layout;

Layout layout_dense(DType dtype, Shape shape);
bool layout_is_dense(const Layout *layout);

/* The same elements in the same order under another shape. False if that takes a copy. */
bool layout_reshape(const Layout *layout, Shape shape, Layout *reshaped);

/* Drops axes of size 1 and merges neighbours, as far as all `count` layouts of one shape allow. At
 * least one axis remains. */
void layouts_simplify(Layout *layouts, int count);

#endif
