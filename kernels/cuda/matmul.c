/* Matrix products, by cuBLASLt.
 *
 * Its matrices are column-major, which is how it sees the transpose of a row-major one. So y = a b
 * is asked for as y' = b' a'. The bias and the activation are an own kernel's, since the library
 * does not promise that its ReLU passes a NaN on. */
#include <stdlib.h>

#include "kernels/cuda/gpu.h"

enum { WORKSPACE_LIMIT = 32 << 20, WIDE = 16 };

typedef struct {
    cublasLtMatmulDesc_t product;
    cublasLtMatrixLayout_t a, b, y;
    /* For operands that all start on WIDE bytes, and for any others. */
    cublasLtMatmulHeuristicResult_t wide, narrow;
} Matmul;

/* Describes the transpose of `x`. `alignment` is lowered to what all its columns keep. */
static Status describe(const Layout *x, cublasLtMatrixLayout_t *layout, int32_t *operation,
                       uint32_t *alignment) {
    const int64_t rows = x->shape.dims[1], columns = x->shape.dims[2];
    const bool by_rows = x->strides[2] == 1 && x->strides[1] >= columns;
    const int64_t leading = x->strides[by_rows ? 1 : 2], batch_stride = x->strides[0];
    const int32_t batch = (int32_t)x->shape.dims[0];
    *operation = by_rows ? CUBLAS_OP_N : CUBLAS_OP_T;
    *alignment = leading % 4 == 0 && (batch == 1 || batch_stride % 4 == 0) ? WIDE : sizeof(float);

    Status status = OK;
    if (max_i64(max_i64(rows, columns), max_i64(leading, x->shape.dims[0])) > INT32_MAX)
        TRY(status_new(STATUS_UNIMPLEMENTED, "a matrix of shape %s is too large for cuBLASLt",
                       shape_text(x->shape).text));
    TRY(CUBLAS(cublasLtMatrixLayoutCreate, layout, CUDA_R_32F, (uint64_t)(by_rows ? columns : rows),
               (uint64_t)(by_rows ? rows : columns), leading));
    if (batch == 1) goto done;
    TRY(CUBLAS(cublasLtMatrixLayoutSetAttribute, *layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
               &batch, sizeof batch));
    TRY(CUBLAS(cublasLtMatrixLayoutSetAttribute, *layout,
               CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &batch_stride, sizeof batch_stride));
done:
    return status;
}

/* `alignments` are those of the library's A, B and D. */
static Status choose(Stream *stream, const Matmul *m, const uint32_t alignments[3],
                     cublasLtMatmulHeuristicResult_t *choice) {
    const uint64_t workspace = WORKSPACE_LIMIT;
    /* A sum that is split is added up in the workspace, in a fixed order. */
    const uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        const void *value;
        size_t bytes;
    } wishes[] = {
        {CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof workspace},
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &schemes, sizeof schemes},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &alignments[0], sizeof(uint32_t)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &alignments[1], sizeof(uint32_t)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &alignments[2], sizeof(uint32_t)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &alignments[2], sizeof(uint32_t)},
    };
    Status status = OK;
    cublasLtMatmulPreference_t preference = NULL;
    int found = 0;
    TRY(CUBLAS(cublasLtMatmulPreferenceCreate, &preference));
    for (int i = 0; i < COUNT_OF(wishes); i++)
        TRY(CUBLAS(cublasLtMatmulPreferenceSetAttribute, preference, wishes[i].name,
                   wishes[i].value, wishes[i].bytes));
    TRY(CUBLAS(cublasLtMatmulAlgoGetHeuristic, gpu_stream(stream)->cublas, m->product, m->b, m->a,
               m->y, m->y, preference, 1, choice, &found));
    if (!found) TRY(status_new(STATUS_UNIMPLEMENTED, "cuBLASLt has no algorithm for this product"));
done:
    if (preference) cublasLtMatmulPreferenceDestroy(preference);
    return status;
}

static Status matmul_prepare(Stream *stream, Kernel *kernel) {
    Gpu *gpu = gpu_of(stream);
    Matmul *m = kernel->prepared = calloc(1, sizeof *m);
    if (!m) return status_out_of_memory();
    const Layout y = layout_dense(DTYPE_F32, kernel->spec.outputs[0].shape);
    const uint32_t narrow[3] = {sizeof(float), sizeof(float), sizeof(float)};
    uint32_t wide[3];
    int32_t operations[3];

    Status status = OK;
    pthread_mutex_lock(&gpu->lock);
    TRY(describe(&kernel->spec.inputs[1], &m->b, &operations[0], &wide[0]));
    TRY(describe(&kernel->spec.inputs[0], &m->a, &operations[1], &wide[1]));
    TRY(describe(&y, &m->y, &operations[2], &wide[2]));
    TRY(CUBLAS(cublasLtMatmulDescCreate, &m->product,
               kernel->spec.bfloat16 ? CUBLAS_COMPUTE_32F_FAST_16BF
               : gpu->tf32           ? CUBLAS_COMPUTE_32F_FAST_TF32
                                     : CUBLAS_COMPUTE_32F,
               CUDA_R_32F));
    TRY(CUBLAS(cublasLtMatmulDescSetAttribute, m->product, CUBLASLT_MATMUL_DESC_TRANSA,
               &operations[0], sizeof(int32_t)));
    TRY(CUBLAS(cublasLtMatmulDescSetAttribute, m->product, CUBLASLT_MATMUL_DESC_TRANSB,
               &operations[1], sizeof(int32_t)));
    TRY(choose(stream, m, wide, &m->wide));
    TRY(choose(stream, m, narrow, &m->narrow));
    kernel->scratch_bytes =
        max_i64((int64_t)m->wide.workspaceSize, (int64_t)m->narrow.workspaceSize);
done:
    pthread_mutex_unlock(&gpu->lock);
    return status;
}

static Status matmul_launch(Stream *stream, const Call *call) {
    const Matmul *m = call->kernel->prepared;
    const void *a = call->inputs[0], *b = call->inputs[1];
    void *y = call->outputs[0];
    const bool is_wide = ((uintptr_t)a | (uintptr_t)b | (uintptr_t)y) % WIDE == 0;
    const cublasLtMatmulHeuristicResult_t *choice = is_wide ? &m->wide : &m->narrow;
    const float one = 1, zero = 0;

    Status status = OK;
    enum cudaStreamCaptureMode mode;
    TRY(library_enter(stream, &mode));
    TRY(library_leave(stream, mode,
                      CUBLAS(cublasLtMatmul, gpu_stream(stream)->cublas, m->product, &one, b, m->b,
                             a, m->a, &zero, y, m->y, y, m->y, &choice->algo,
                             choice->workspaceSize ? call->scratch : NULL, choice->workspaceSize,
                             gpu_stream(stream)->queue)));
    TRY(launch_epilogue(stream, call, *(const Activation *)call->kernel->spec.attributes));
done:
    return status;
}

static void matmul_destroy(Kernel *kernel) {
    Matmul *m = kernel->prepared;
    if (!m) return;
    if (m->product) cublasLtMatmulDescDestroy(m->product);
    if (m->a) cublasLtMatrixLayoutDestroy(m->a);
    if (m->b) cublasLtMatrixLayoutDestroy(m->b);
    if (m->y) cublasLtMatrixLayoutDestroy(m->y);
    free(m);
}

const KernelImpl cuda_matmul = {.name = "cuBLASLt product",
                                .prepare = matmul_prepare,
                                .launch = matmul_launch,
                                .destroy = matmul_destroy};
