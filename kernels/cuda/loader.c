#include "kernels/cuda/cuda.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* NOLINTBEGIN(clang-analyzer-optin.taint.GenericTaint): the kernel gives the program's path. */
Status cuda_module_open(const char *path, const CudaModule **module) {
    char beside[PATH_MAX + 32] = "";
    if (!path) {
        if (readlink("/proc/self/exe", beside, PATH_MAX) < 0)
            return status_from_errno("finding the program's directory");
        char *name = strrchr(beside, '/');
        snprintf(name, sizeof beside - (size_t)(name - beside), "/../lib/libfitd_cuda.so");
        if (access(beside, F_OK) != 0)
            return status_new(STATUS_UNAVAILABLE, "this build has no CUDA back end (%s is missing)",
                              beside);
        /* Loading cuBLASLt takes time and memory, which a server with no GPU should not pay. */
        if (!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL))
            return status_new(STATUS_UNAVAILABLE, "there is no NVIDIA driver: %s", dlerror());
        path = beside;
    }
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    *module = library ? dlsym(library, "fitd_cuda_module") : NULL;
    if (!*module)
        return status_new(STATUS_UNAVAILABLE, "the CUDA back end does not load: %s", dlerror());
    if (strcmp((*module)->version, FITD_VERSION) != 0)
        return status_new(STATUS_UNAVAILABLE, "%s belongs to fitd %s, and this is fitd %s", path,
                          (*module)->version, FITD_VERSION);
    return OK;
}
/* NOLINTEND(clang-analyzer-optin.taint.GenericTaint) */
