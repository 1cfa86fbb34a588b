/* Makes cases from short descriptions, for the table and for benchmarks. */
#ifndef KERNELS_CHECK_BUILD_H
#define KERNELS_CHECK_BUILD_H

#include "kernels/check/check.h"

/* Starts as {.arena = ...}. A builder that runs out of memory sets `failed` and goes on. */
typedef struct {
    Arena *arena;
    CheckCase *cases;
    int count;
    bool failed;
    CheckCase spare;
} CaseList;

/* The builders that give a case give one that is valid until the next is added. */
CheckCase *case_add(CaseList *list, OpKind kind, const char *format, ...) PRINTF_LIKE(3, 4);
void case_operand(CheckOperands *operands, Layout layout, FillKind fill);
void case_floats(CheckOperands *operands, Shape shape, FillKind fill);

typedef struct {
    int64_t batch, rows, depth, columns;
    bool transpose_a, transpose_b, share_a, share_b; /* a shared matrix serves the whole batch */
    int gap;                                         /* unused elements after each stored row */
    bool bias;
    float relu_cap;
} MatmulCase;

/* Strides, dilations and groups that are left as 0 mean 1. */
typedef struct {
    Shape x;
    int32_t filters, groups;
    int32_t size[3], stride[3], dilation[3], before[3], after[3];
    bool bias;
    float relu_cap;
} WindowCase;

CheckCase *case_matmul(CaseList *list, MatmulCase m);
CheckCase *case_conv(CaseList *list, OpKind kind, WindowCase w);
CheckCase *case_pool(CaseList *list, OpKind kind, PoolKind pool, WindowCase w);
CheckCase *case_batch_norm(CaseList *list, OpKind kind, Shape shape, float relu_cap);
CheckCase *case_softmax(CaseList *list, Shape shape, bool logarithm);
CheckCase *case_gather(CaseList *list, DType stored, DType result, int32_t table_rows, Shape y);
CheckCase *case_update(CaseList *list, UpdateRule rule, const int64_t *sizes, int count);

/* `fn` of the inputs in order, or just the first input for FN_LOAD. The caller adds the inputs. */
CheckCase *case_map(CaseList *list, const char *name, Fn fn, Layout y);
/* Likewise. Each bit of `axes` marks one to reduce. */
CheckCase *case_reduce(CaseList *list, const char *name, Fn fn, ReduceKind kind, DType result,
                       Shape shape, unsigned axes);

typedef struct {
    RecurrentAttributes with;
    int64_t steps, rows, units;
    bool masked, noise;
} RecurrentCase;

CheckCase *case_recurrent(CaseList *list, OpKind kind, RecurrentCase r);
void case_add_recurrences(CaseList *list); /* the table's cases of both ops */
void case_add_images(CaseList *list);

#endif
