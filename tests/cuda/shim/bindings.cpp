// fp8comm._C with its CUDA half only.
#define FP8COMM_WITH_CUDA
#include "cpu/signals.cpp"
#include "cuda/bind.cpp"
#include "module.cpp"

void fp8comm::bind_cpu(py::module_) {}
