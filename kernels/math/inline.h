/* kernels/math/ holds the maths of one element, written once in the common subset of C and C++.
 * The CPU back end wraps it in vector loops, and the CUDA back end in grid-stride kernels. */
#ifndef KERNELS_MATH_INLINE_H
#define KERNELS_MATH_INLINE_H

#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define MATH_INLINE static __host__ __device__ __forceinline__
#define MATH_UNROLL
#else
#define MATH_INLINE static inline __attribute__((always_inline))
#define MATH_UNROLL _Pragma("GCC unroll 16") /* lets a loop around the next one vectorize */
#endif

/* One element in a program's register. Who reads it knows which member it is. */
typedef union {
    float f;
    int32_t i;
} Lane;

#endif
