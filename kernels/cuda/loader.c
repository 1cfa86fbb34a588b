#include "kernels/cuda/cuda.h"

#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

#include "common/program.h"

Status cuda_module_open(const char *path, const CudaModule **module) {
    char beside[PATH_MAX] = "";
    if (!path) {
        Status status = program_neighbour("../lib/libfitd_cuda.so", beside);
        if (status) return status;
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
