// Kernels go through the real NVRTC to the emulator, within a real GPU's limits.
#include <nvrtc.h>

#include "tests/fake_gpu/rules/fixture.h"
#include "tests/files.h"

namespace fake_gpu {
namespace {

constexpr const char* kSource = R"(
extern "C" __global__ void __launch_bounds__(64) reverse(float* x, char unused, double shift) {
  __shared__ float tile[64];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x] + shift;
}
)";

class FakeKernels : public OnFakeGpu {
 protected:
  static cudaKernel_t load(const char* architecture = "--gpu-architecture=sm_90") {
    nvrtcProgram program = nullptr;
    size_t size = 0;
    EXPECT_EQ(nvrtcCreateProgram(&program, kSource, "a.cu", 0, nullptr, nullptr), NVRTC_SUCCESS);
    EXPECT_EQ(nvrtcCompileProgram(program, 1, &architecture), NVRTC_SUCCESS);
    EXPECT_EQ(nvrtcGetCUBINSize(program, &size), NVRTC_SUCCESS);
    std::string cubin(size, '\0');
    EXPECT_EQ(nvrtcGetCUBIN(program, cubin.data()), NVRTC_SUCCESS);
    const shardwright::internal::ScratchFolder folder;
    cudaLibrary_t library = nullptr;
    cudaKernel_t kernel = nullptr;
    EXPECT_EQ(cudaLibraryLoadFromFile(&library, folder.write("a.cubin", cubin).c_str(), nullptr,
                                      nullptr, 0, nullptr, nullptr, 0),
              cudaSuccess);
    EXPECT_EQ(cudaLibraryGetKernel(&kernel, library, "absent"), cudaErrorSymbolNotFound);
    EXPECT_EQ(cudaLibraryGetKernel(&kernel, library, "reverse"), cudaSuccess);
    return kernel;
  }

  // The parameters are gone when this returns, so the launch must have copied them.
  cudaError_t launch(cudaKernel_t kernel, float* x, dim3 grid, dim3 block, size_t shared = 0) {
    char unused = 0;
    double shift = 10;
    std::array<void*, 3> parameters = {&x, &unused, &shift};
    const cudaError_t status =
        cudaLaunchKernel(kernel, grid, block, parameters.data(), shared, stream);
    shift = 0;
    return status;
  }
};

TEST_F(FakeKernels, RunWithTheParametersOfTheirLaunch) {
  float* x = upload({1, 2, 3}, stream);
  ASSERT_EQ(launch(load(), x, 1, 3), cudaSuccess);
  EXPECT_THAT(download(x, 3, stream), testing::ElementsAre(13, 12, 11));
}

TEST_F(FakeKernels, TheCompilersFiguresAreRead) {
  cudaFuncAttributes attributes;
  ASSERT_EQ(cudaFuncGetAttributes(&attributes, load()), cudaSuccess);
  EXPECT_EQ(attributes.maxThreadsPerBlock, 64);
  EXPECT_GE(attributes.sharedSizeBytes, 64 * sizeof(float));
  EXPECT_THAT(attributes.numRegs, testing::AllOf(testing::Ge(4), testing::Le(32)));
}

TEST_F(FakeKernels, LaunchLimitsAreChecked) {
  cudaKernel_t kernel = load();
  float* x = allocate(64);
  EXPECT_EQ(launch(kernel, x, 0, 32), cudaErrorInvalidConfiguration);
  EXPECT_EQ(launch(kernel, x, {1, 65536}, 32), cudaErrorInvalidConfiguration);
  EXPECT_EQ(launch(kernel, x, 1, 1025), cudaErrorInvalidConfiguration);
  EXPECT_EQ(launch(kernel, x, 1, 65), cudaErrorLaunchOutOfResources);
  EXPECT_EQ(launch(kernel, x, 1, 64, 64 << 10), cudaErrorInvalidValue);
  constexpr cudaFuncAttribute kShared = cudaFuncAttributeMaxDynamicSharedMemorySize;
  EXPECT_EQ(cudaKernelSetAttributeForDevice(kernel, kShared, 228 << 10, 0), cudaErrorInvalidValue);
  EXPECT_EQ(cudaKernelSetAttributeForDevice(kernel, kShared, 64 << 10, 0), cudaSuccess);
  EXPECT_EQ(launch(kernel, x, 1, 64, 64 << 10), cudaSuccess);
  EXPECT_EQ(launch(load("--gpu-architecture=sm_80"), x, 1, 64), cudaErrorNoKernelImageForDevice);
}

TEST_F(FakeKernels, StayInDeviceMemory) {
  cudaKernel_t kernel = load();
  Floats host(64);
  EXPECT_UNDEFINED((launch(kernel, allocate(64) + 1, 1, 64), cudaStreamSynchronize(stream)),
                   "reverse.*went outside its memory");
  EXPECT_UNDEFINED((launch(kernel, host.data(), 1, 64), cudaStreamSynchronize(stream)),
                   "pageable host memory");
}

}  // namespace
}  // namespace fake_gpu
