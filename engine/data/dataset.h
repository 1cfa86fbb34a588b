/* Data as jobs see it: named tensors in host memory, in their own dtypes. A Dataset only points at
 * memory, which its maker keeps alive and unchanged. Any number of threads may read it. */
#ifndef ENGINE_DATA_DATASET_H
#define ENGINE_DATA_DATASET_H

#include "kernels/tensor.h"

/* Dense, and aligned as its elements are. */
typedef struct {
    const char *name; /* "" if it has none */
    DType dtype;
    Shape shape;
    void *data;
} HostTensor;

typedef struct {
    const HostTensor *tensors;
    int count;
} Columns;

/* Every tensor has rank 1 or more, no empty axis, and `rows` as its first size. */
typedef struct {
    int64_t rows; /* 1 to INT32_MAX */
    Columns x, y, sample_weight;
} Dataset;

#endif
