#pragma once

#include <cfenv>

namespace fp8comm::cpu {

// Undoes torch.set_flush_denormal, or a changed rounding mode, on this thread for a while.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace fp8comm::cpu
