#include "kernels/math/random.h"
#include "kernels/tensor.h"
#include "tests/unit/support.h"

static void dtype_names(void **state) {
    (void)state;
    DType found = DTYPE_INDEX;
    for (DType dtype = DTYPE_F32; dtype < DTYPE_INDEX; dtype++) {
        assert_true(dtype_from_name(dtype_name(dtype), &found));
        assert_int_equal(found, dtype);
    }
    assert_false(dtype_from_name("index", &found));
    assert_false(dtype_from_name("float", &found));
}

static void checked_bytes(void **state) {
    (void)state;
    const int64_t huge = INT64_C(1) << 31;
    int64_t bytes = -1;
    assert_true(shape_checked_bytes(SHAPE(3, 5), DTYPE_F16, &bytes));
    assert_int_equal(bytes, 30);
    assert_true(shape_checked_bytes(SCALAR, DTYPE_F64, &bytes));
    assert_int_equal(bytes, 8);
    assert_true(shape_checked_bytes(SHAPE(0, 7), DTYPE_F32, &bytes));
    assert_int_equal(bytes, 0);
    assert_true(shape_checked_bytes(SHAPE(huge, huge), DTYPE_U8, &bytes));
    assert_false(shape_checked_bytes(SHAPE(huge, huge), DTYPE_I16, &bytes));
    assert_false(shape_checked_bytes(SHAPE(0, huge, huge, huge), DTYPE_U8, &bytes));
    assert_false(shape_checked_bytes(SHAPE(-2, -2), DTYPE_U8, &bytes));
}

static void shape_texts(void **state) {
    (void)state;
    const ShapeText texts[] = {shape_text(SCALAR), shape_text(SHAPE(4)), shape_text(SHAPE(-1, 28))};
    assert_string_equal(texts[0].text, "()");
    assert_string_equal(texts[1].text, "(4,)");
    assert_string_equal(texts[2].text, "(None, 28)");
    Shape longest = {.rank = MAX_RANK};
    for (int i = 0; i < MAX_RANK; i++) longest.dims[i] = INT64_MAX;
    const ShapeText text = shape_text(longest);
    assert_int_equal(text.text[MAX_RANK * 21 - 1], ')');
}

static int64_t offset_of(const Layout *layout, int64_t element) {
    int64_t offset = 0;
    for (int i = layout->shape.rank - 1; i >= 0; element /= layout->shape.dims[i--])
        offset += element % layout->shape.dims[i] * layout->strides[i];
    return offset;
}

static bool same_elements(const Layout *a, const Layout *b) {
    bool same = shape_elements(a->shape) == shape_elements(b->shape);
    for (int64_t i = 0; same && i < shape_elements(a->shape); i++)
        same = offset_of(a, i) == offset_of(b, i);
    return same;
}

/* Of 24 elements. */
static Shape random_shape(uint32_t key) {
    static const int factors[] = {2, 2, 2, 3};
    Shape shape = {.rank = 1 + (int)(random_bits(9, key) % 5)};
    for (int i = 0; i < shape.rank; i++) shape.dims[i] = 1;
    for (uint32_t i = 0; i < 4; i++) shape.dims[random_bits(i, key) % shape.rank] *= factors[i];
    return shape;
}

/* Dense, but with some axes broadcast, reversed or spaced out. */
static Layout random_layout(Shape shape, uint32_t key) {
    static const int scales[] = {0, -1, 2, 1, 1, 1, 1, 1};
    Layout layout = layout_dense(DTYPE_F32, shape);
    for (int i = 0; i < shape.rank; i++) layout.strides[i] *= scales[random_bits(20 + i, key) % 8];
    return layout;
}

static void simplifying_keeps_the_elements(void **state) {
    (void)state;
    for (uint32_t key = 0; key < 2000; key++) {
        const Shape shape = random_shape(key);
        const Layout dense = layout_dense(DTYPE_F32, shape);
        const Layout before[] = {random_layout(shape, key), random_layout(shape, ~key)};
        Layout after[] = {before[0], before[1]};
        layouts_simplify(after, 2);
        assert_true(shape_equal(after[0].shape, after[1].shape));
        for (int k = 0; k < 2; k++) assert_true(same_elements(&before[k], &after[k]));
        assert_int_equal(layout_is_dense(&before[0]), same_elements(&before[0], &dense));
        if (layout_is_dense(&before[0]) && layout_is_dense(&before[1]))
            assert_int_equal(after[0].shape.rank, 1);
    }
}

static void reshaping_succeeds_just_when_strides_exist(void **state) {
    (void)state;
    for (uint32_t key = 0; key < 2000; key++) {
        const Layout old = random_layout(random_shape(key), key);
        /* The only strides that could work are the offsets of one step along each new axis. */
        Layout only = layout_dense(DTYPE_F32, random_shape(~key)), found;
        for (int i = 0; i < only.shape.rank; i++)
            only.strides[i] = offset_of(&old, only.strides[i]);
        const bool possible = layout_reshape(&old, only.shape, &found);
        assert_int_equal(possible, same_elements(&old, &only));
        if (possible) assert_true(same_elements(&old, &found));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dtype_names),
        cmocka_unit_test(checked_bytes),
        cmocka_unit_test(shape_texts),
        cmocka_unit_test(simplifying_keeps_the_elements),
        cmocka_unit_test(reshaping_succeeds_just_when_strides_exist),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
