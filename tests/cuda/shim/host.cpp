// The CPU's kernels for changes, which read bytes from elsewhere, for the sanitizers.
#include "cpu/changes.cpp"

// Under another name nothing refers to the other loops, and they are not compiled.
#define kPortableLoops kUnusedLoops
#include "cpu/portable.cpp"

namespace fp8comm {

template <typename Job>
void run_on_host(const Job& job, int threads) {
  cpu::Loops loops = {};
  loops.find_unequal = cpu::find_unequal;
  loops.checksum = cpu::checksum;
  loops.checksum_replaced = cpu::checksum_replaced;
  loops.sum_changes = cpu::sum_changes;
  cpu::run(loops, job, threads);
}

template void run_on_host(const FindChanges&, int);
template void run_on_host(const JoinRecords&, int);
template void run_on_host(const ApplyChanges&, int);

}  // namespace fp8comm
