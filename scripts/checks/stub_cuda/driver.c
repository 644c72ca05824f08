// Two pretend H100s. Device memory is host memory, kernels do nothing, and calls are traced.
// Each line of the trace starts with a process ID and the GPU that its thread has selected.
// run.py forwards each function of CUDA's libraries here. One that is not here returns success.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver_types.h"

#define GPUS 2
#define PAGE 4096
#define TRACE(format, ...) (trace && fprintf(trace, "%d gpu%d " format, getpid(), device, ##__VA_ARGS__))

static FILE *trace;
static size_t memory = 80ul << 30;  // each process has this much of each GPU to itself
static struct { int active, flags; size_t used; } contexts[GPUS];
static __thread int device, has_context;

__attribute__((constructor)) static void read_environment(void) {
    const char *path = getenv("STUB_CUDA_TRACE"), *megabytes = getenv("STUB_CUDA_MEMORY_MB");
    if (path && (trace = fopen(path, "a"))) setlinebuf(trace);
    if (megabytes) memory = (size_t)atol(megabytes) << 20;
}

void stub_note(const char *name) { TRACE("call %s\n", name); }

// A real context takes some 500 MB of its GPU. The runtime opens one on the thread's GPU, which is 0
// on a new thread, for any call but those that only ask about devices.
static void open_context(int index, const char *cause) {
    int device = index;
    if (!__atomic_exchange_n(&contexts[index].active, 1, __ATOMIC_SEQ_CST)) TRACE("context %s\n", cause);
}

void stub_need_context(const char *cause) { open_context(device, cause), has_context = 1; }
#define NEED_CONTEXT stub_need_context(__func__)

static int new_handle(void **handle) { *handle = calloc(1, 8); return 0; }

static int allocate(void **pointer, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *pointer = mmap(0, bytes + PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
    return 0;
}

#define PINNED_SLOTS (1 << 16)
static struct { char *start; size_t bytes; } pinned[PINNED_SLOTS];
static int pinned_count;

static int allocate_pinned(void **pointer, size_t bytes) {
    int slot = __atomic_fetch_add(&pinned_count, 1, __ATOMIC_SEQ_CST) % PINNED_SLOTS;
    NEED_CONTEXT;
    allocate(pointer, bytes);
    pinned[slot].start = *pointer, pinned[slot].bytes = bytes;
    return 0;
}

static int is_pinned(char *pointer) {
    for (int slot = 0; slot < pinned_count && slot < PINNED_SLOTS; slot++)
        if (pinned[slot].start <= pointer && pointer < pinned[slot].start + pinned[slot].bytes) return 1;
    return 0;
}

static int attribute(int which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    default: return 1024;
    }
}

// The driver

int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = STUB_VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = GPUS; return 0; }
int cuDeviceGet(int *found, int index) { *found = index; return 0; }
int cuDeviceGetName(char *name, int room, int index) { strcpy(name, "Stub H100"); return 0; }
int cuDeviceGetPCIBusId(char *name, int room, int index) { sprintf(name, "0000:0%d:00.0", index); return 0; }
int cuDeviceGetAttribute(int *value, int which, int index) { *value = attribute(which); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int index) { *bytes = memory; return 0; }
int cuDevicePrimaryCtxRetain(intptr_t *context, int index) { open_context(index, __func__); *context = index + 1; return 0; }
int cuDevicePrimaryCtxSetFlags_v2(int index, int flags) { contexts[index].flags = flags; return 0; }
int cuCtxSetCurrent(intptr_t context) { device = context ? context - 1 : 0, has_context = context != 0; return 0; }
int cuCtxGetCurrent(intptr_t *context) { *context = has_context ? device + 1 : 0; return 0; }
int cuDevicePrimaryCtxGetState(int index, int *flags, int *active) { *flags = contexts[index].flags, *active = contexts[index].active; return 0; }
int cuGetExportTable(void) { return cudaErrorNotSupported; }
int cuTensorMapEncodeTiled(void) { return 0; }
int cuMemHostAlloc(void **pointer, size_t bytes) { return allocate_pinned(pointer, bytes); }
int cuMemFreeHost(void *pointer) { return 0; }
int cuModuleLoadData(void **module, void *image) { return new_handle(module); }
int cuModuleUnload(void *module) { return 0; }
int cuModuleGetFunction(char **function, void *module, const char *name) { *function = strdup(name); return 0; }
int cuFuncGetAttribute(int *value, int which, void *function) { *value = 1024; return 0; }
int cuLaunchKernel(char *function) { TRACE("launch %s\n", function); return 0; }
int cuLaunchKernelEx(void *configuration, char *function) { return cuLaunchKernel(function); }
int cuFuncSetAttribute(void) { return 0; }
int cuFuncSetCacheConfig(void) { return 0; }
int cuCtxGetLimit(size_t *limit) { *limit = 0; return 0; }
int cuCtxSetLimit(void) { return 0; }
int cuGetErrorString(int error, const char **text) { *text = "stub"; return 0; }
int cuPointerGetAttribute(void **on_device, int which, void *pointer) { *on_device = pointer; return 0; }

// The runtime

int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cudaSetDevice(int index) { device = index; NEED_CONTEXT; return 0; }
int cudaGetDevice(int *index) { *index = device; return 0; }
int cudaRuntimeGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaDeviceGetAttribute(int *value, int which, int index) { *value = attribute(which); return 0; }
int cudaMemGetInfo(size_t *spare, size_t *total) { NEED_CONTEXT; *total = memory, *spare = memory - contexts[device].used; return 0; }
int cudaMallocHost(void **pointer, size_t bytes) { return allocate_pinned(pointer, bytes); }
int cudaHostAlloc(void **pointer, size_t bytes) { return allocate_pinned(pointer, bytes); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -3; return 0; }
int cudaGetLastError(void) { return 0; }
const char *cudaGetErrorString(int error) { return "stub"; }
const char *cudaGetErrorName(int error) { return "stub"; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *found, void *pointer) {
    *found = (struct cudaPointerAttributes){.type = is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered};
    return 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **found, int version, long flags, int *status) {
    *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (status) *status = *found ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return 0;
}

// PyTorch makes all its streams at once and hands them out in turn, so one counts from its first use.
typedef struct { int used; } Stream;
typedef struct { int flags; } Event;

static void use_stream(Stream *stream) {
    int is_default = (void *)stream <= (void *)cudaStreamPerThread;
    if (!is_default && !__atomic_exchange_n(&stream->used, 1, __ATOMIC_SEQ_CST)) TRACE("stream used\n");
}

int cudaStreamCreateWithFlags(void **stream) { NEED_CONTEXT; return new_handle(stream); }
int cudaStreamCreateWithPriority(void **stream) { return cudaStreamCreateWithFlags(stream); }
int cudaStreamDestroy(Stream *stream) { NEED_CONTEXT; if (stream && stream->used) TRACE("stream destroyed\n"); return 0; }
int cudaEventCreateWithFlags(Event **event, int flags) { NEED_CONTEXT; new_handle((void **)event); (*event)->flags = flags; return 0; }

// A thread captures one graph at a time. As on a real device, it may not wait meanwhile.
static __thread void *captured_stream;
static __thread unsigned long long capture_id;

static int capturing(void *stream) { return stream && stream == captured_stream; }

// A batch is under way once its graph or its download is queued. Only the wait for that takes time.
static __thread int batch_queued;

static int synchronize(int sleeps) {
    NEED_CONTEXT;
    TRACE("synchronize %s\n", sleeps ? "asleep" : "spinning");
    const char *wait = getenv("STUB_CUDA_WAIT_MICROSECONDS");
    if (wait && batch_queued) usleep(atoi(wait));
    batch_queued = 0;
    return captured_stream ? cudaErrorStreamCaptureUnsupported : 0;
}

int cudaDeviceSynchronize(void) { return synchronize(contexts[device].flags & cudaDeviceScheduleBlockingSync); }
int cudaStreamSynchronize(void *stream) { use_stream(stream); return cudaDeviceSynchronize(); }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 1; return 0; }
int cudaEventElapsedTime_v2(float *milliseconds) { return cudaEventElapsedTime(milliseconds); }
int cudaEventSynchronize(Event *event) { return synchronize(event->flags & cudaEventBlockingSync); }
int cudaStreamIsCapturing(void *stream, int *status) { *status = capturing(stream); return 0; }
int cudaStreamEndCapture(void *stream, void **graph) { TRACE("capture ends\n"); captured_stream = 0; return new_handle(graph); }
int cudaGraphInstantiateWithFlags(void **runnable) { return new_handle(runnable); }
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return 0; }
int cudaGraphLaunch(void *runnable) { NEED_CONTEXT; batch_queued = 1; TRACE("launch graph\n"); return 0; }

int cudaStreamBeginCapture(void *stream) {
    static unsigned long long captures;
    use_stream(stream);
    TRACE("capture begins\n");
    captured_stream = stream, capture_id = __atomic_add_fetch(&captures, 1, __ATOMIC_SEQ_CST);
    return 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id) {
    *status = capturing(stream);
    if (id) *id = capture_id;
    return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
    *properties = (struct cudaDeviceProp){
        .name = "Stub H100", .major = 9, .multiProcessorCount = 132, .warpSize = 32,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .totalGlobalMem = memory,
        .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .regsPerMultiprocessor = 65536, .maxGridSize = {INT32_MAX, 65535, 65535},
        .maxThreadsDim = {1024, 1024, 64}};
    return 0;
}

// CUDA 12's names for the same.
int cudaStreamGetCaptureInfo_v2(void *stream, int *status, void *id) { return cudaStreamGetCaptureInfo(stream, status, id); }
int cudaGetDeviceProperties_v2(void *properties, int index) { return cudaGetDeviceProperties(properties, index); }

// This lies in the page before each block. The trace gives a block's size, and then all that is in use.
typedef struct { size_t bytes; int device; } Block;

int cudaMalloc(char **pointer, size_t bytes) {
    NEED_CONTEXT;
    size_t used = __atomic_add_fetch(&contexts[device].used, bytes, __ATOMIC_SEQ_CST);
    if (used > memory) {
        __atomic_sub_fetch(&contexts[device].used, bytes, __ATOMIC_SEQ_CST);
        TRACE("refused %zu\n", bytes);
        *pointer = 0;
        return cudaErrorMemoryAllocation;
    }
    TRACE("malloc %zu %zu\n", bytes, used);
    allocate((void **)pointer, PAGE + bytes);
    *(Block *)*pointer = (Block){bytes, device};
    *pointer += PAGE;
    return 0;
}

int cudaFree(char *pointer) {
    NEED_CONTEXT;
    if (!pointer) return 0;
    Block block = *(Block *)(pointer - PAGE);
    size_t used = __atomic_sub_fetch(&contexts[block.device].used, block.bytes, __ATOMIC_SEQ_CST);
    TRACE("free %zu %zu\n", block.bytes, used);
    return munmap(pointer - PAGE, block.bytes + 2 * PAGE);
}

// What comes back from the device is zeros, so that every answer is finite.
static int copy(const char *how, void *target, void *source, size_t bytes, int kind) {
    NEED_CONTEXT;
    int up = kind == cudaMemcpyHostToDevice, down = kind == cudaMemcpyDeviceToHost;
    const char *host = !up && !down ? "device" : is_pinned(up ? source : target) ? "pinned" : "pageable";
    TRACE("copy %s %s %s %zu\n", up ? "up" : down ? "down" : "within", how, host, bytes);
    if (down && is_pinned(target)) batch_queued = 1;
    if (kind == cudaMemcpyDeviceToHost) memset(target, 0, bytes);
    else if (kind != cudaMemcpyDeviceToDevice) memmove(target, source, bytes);
    return 0;
}

int cudaMemcpy(void *target, void *source, size_t bytes, int kind) { return copy("blocking", target, source, bytes, kind); }
int cudaMemcpyAsync(void *target, void *source, size_t bytes, int kind, void *stream) { use_stream(stream); return copy("async", target, source, bytes, kind); }

#define KERNEL_SLOTS (1 << 17)
static struct { void *function; char *name; } kernels[KERNEL_SLOTS];

static int slot_of(void *function) {
    int slot = ((uintptr_t)function >> 4) % KERNEL_SLOTS;
    while (kernels[slot].function && kernels[slot].function != function) slot = (slot + 1) % KERNEL_SLOTS;
    return slot;
}

void **__cudaRegisterFatBinary(void *binary) { return malloc(8); }

void __cudaRegisterFunction(void *binary, void *function, char *on_device, char *name) {
    int slot = slot_of(function);
    kernels[slot].function = function, kernels[slot].name = name;
}

int cudaLaunchKernel(void *function) { NEED_CONTEXT; TRACE("launch %.120s\n", kernels[slot_of(function)].name); return 0; }
int cudaLaunchKernelExC(void *configuration, void *function) { return cudaLaunchKernel(function); }
int __cudaGetKernel(void **kernel, void *function) { *kernel = function; return 0; }
int __cudaLaunchKernel(void *kernel) { return cudaLaunchKernel(kernel); }

// cuBLAS

int cublasCreate_v2(void **handle) { NEED_CONTEXT; return new_handle(handle); }
int cublasLtCreate(void **handle) { return new_handle(handle); }
int cublasGemmEx(void *handle, int a, int b, int m, int n, int k) { TRACE("launch gemm %d %d %d\n", m, n, k); return 0; }
int cublasSgemm_v2(void *handle, int a, int b, int m, int n, int k) { return cublasGemmEx(handle, a, b, m, n, k); }
int cublasSgemmEx(void *handle, int a, int b, int m, int n, int k) { return cublasGemmEx(handle, a, b, m, n, k); }
int cublasLtMatmul(void) { TRACE("launch gemm\n"); return 0; }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *how, void *a, void *b, void *c, void *d, void *preference, int room, void *found, int *count) { *count = 1; return 0; }
int cublasGemmStridedBatchedEx(void *handle, int a, int b, int m, int n, int k) { return cublasGemmEx(handle, a, b, m, n, k); }

// cuDNN's graph interface. Its heuristics offer two engines, and only the first uses tensor cores.

enum { HEURISTIC_RESULTS = 202, CONFIG_ENGINE = 300, CONFIG_WORKSPACE = 303, CONFIG_SHARED_MEMORY = 304,
       PLAN_CONFIG = 401, PLAN_WORKSPACE = 402, GRAPH_ENGINE_COUNT = 802, ENGINE_INDEX = 1301,
       ENGINE_NOTES = 1303 };
enum { TENSOR_CORE_ENGINE = 1, ENGINES = 2, TENSOR_CORE_NOTE = 0 };
typedef struct { int engine; } Descriptor;

size_t cudnnGetVersion(void) { return STUB_CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return STUB_VERSION; }
const char *cudnnGetErrorString(int error) { return "stub"; }
int cudnnCreate(void **handle) { NEED_CONTEXT; return new_handle(handle); }
int cudnnCreateTensorDescriptor(void **handle) { return new_handle(handle); }
int cudnnBackendCreateDescriptor(int type, Descriptor **made) { *made = calloc(1, sizeof **made); return 0; }

int cudnnBackendSetAttribute(Descriptor *descriptor, int name, int type, int64_t count, Descriptor **value) {
    if (name == PLAN_CONFIG || name == CONFIG_ENGINE) descriptor->engine = (*value)->engine;
    return 0;
}

int cudnnBackendGetAttribute(Descriptor *descriptor, int name, int type, int64_t room, int64_t *given, void *value) {
    int64_t count = 1;
    switch (name) {
    case HEURISTIC_RESULTS:
        count = value && room && room < ENGINES ? room : ENGINES;
        for (int index = 0; value && room && index < count; index++) ((Descriptor **)value)[index]->engine = index + 1;
        break;
    case ENGINE_NOTES:
        count = descriptor->engine == TENSOR_CORE_ENGINE;
        if (value && room && count) *(int *)value = TENSOR_CORE_NOTE;
        break;
    case CONFIG_ENGINE: if (value) ((Descriptor **)value)[0]->engine = descriptor->engine; break;
    case ENGINE_INDEX: if (value) *(int64_t *)value = descriptor->engine; break;
    case GRAPH_ENGINE_COUNT: if (value) *(int64_t *)value = ENGINES; break;
    case PLAN_WORKSPACE: case CONFIG_WORKSPACE: if (value) *(int64_t *)value = 0; break;
    case CONFIG_SHARED_MEMORY: if (value) *(int32_t *)value = 0; break;
    default: count = 0;
    }
    if (given) *given = count;
    return 0;
}

int cudnnBackendExecute(void *handle, Descriptor *plan) {
    TRACE("launch convolution %s\n", plan->engine == TENSOR_CORE_ENGINE ? "tensor_cores" : "plain");
    return 0;
}

int cudnnAddTensor(void) { TRACE("launch cudnnAddTensor\n"); return 0; }
int cudnnGetRNNTempSpaceSizes(void *handle, void *rnn, int mode, void *input, size_t *work, size_t *reserve) { *work = *reserve = 64; return 0; }
int cudnnDropoutGetStatesSize(void *handle, size_t *bytes) { *bytes = 64; return 0; }
int cudnnGetRNNWeightSpaceSize(void *handle, void *rnn, size_t *bytes) { *bytes = 1 << 20; return 0; }
int cudnnGetReductionWorkspaceSize(void *handle, void *how, void *input, void *output, size_t *bytes) { *bytes = 64; return 0; }
int cudnnGetReductionIndicesSize(void *handle, void *how, void *input, void *output, size_t *bytes) { *bytes = 64; return 0; }

int cudnnGetTensorNdDescriptor(void *tensor, int room, int *type, int *rank, int *shape, int *strides) {
    *rank = 3;
    for (int axis = 0; axis < 3; axis++) shape[axis] = strides[axis] = 1;
    return 0;
}
