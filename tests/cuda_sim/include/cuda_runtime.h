/* Takes the place of the toolkit's header, so that g++ compiles .cu files for the simulator. Types
 * and the runtime's C functions are still the toolkit's own. */
#ifndef TESTS_CUDA_SIM_CUDA_RUNTIME_H
#define TESTS_CUDA_SIM_CUDA_RUNTIME_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus /* nccl.h brings C here too */
#include <bit>
#include <cstdint>
#include <functional>
#include <tuple>
#include <utility>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the names are CUDA's. */
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#undef __forceinline__
#define __shared__ thread_local /* All of a block's threads are fibers of one host thread. */
#define __launch_bounds__(...)
#define __grid_constant__
#define __forceinline__ inline

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

void __syncthreads();

namespace sim {
/* Gives `value` to the warp, and returns what lane `from` gave. */
uint32_t shuffle(unsigned mask, uint32_t value, unsigned from);
cudaError_t launch(const std::function<void()> &thread, dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream);
} // namespace sim

template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
    return std::bit_cast<T>(sim::shuffle(mask, std::bit_cast<uint32_t>(value), lane % 32));
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, (int)(threadIdx.x % 32) ^ bits);
}

inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
    return (uint64_t)((unsigned __int128)a * b >> 64);
}

/* Fibers take turns only where they wait for each other. */
inline int atomicAdd(int *sum, int term) {
    return std::exchange(*sum, *sum + term);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* Arguments are copied here, as the runtime does it, so a graph keeps those of its capture. */
template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
    static_assert((sizeof(Parameters) + ... + 0) <= 4096);
    const std::tuple<Parameters...> values{*(Parameters *)*arguments++...};
    return sim::launch([=] { std::apply(kernel, values); }, grid, block, shared_bytes, stream);
}

#endif
#endif
