// What the runtime reads from described /sys and /proc trees, and where it puts weights.
#include "host/topology.h"

#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <omp.h>
#include <sys/syscall.h>

#include <numeric>

#include "base/memory.h"
#include "base/parallel.h"
#include "host/host.h"
#include "host/numa.h"
#include "scratch_folder.h"

namespace woq::test {
namespace {

using std::to_string;

struct Level {
  std::string size;
  std::string cpus;
};

class Tree : public ScratchFolder {
 public:
  void add_cpu(int cpu, const std::string& siblings, const std::vector<Level>& caches) const {
    const std::string folder = "sys/devices/system/cpu/cpu" + to_string(cpu);
    write(folder + "/topology/thread_siblings_list", siblings);
    for (size_t index = 0; index <= caches.size(); ++index) {
      const std::string cache = folder + "/cache/index" + to_string(index);
      const size_t level = std::max<size_t>(index, 1);
      write(cache + "/level", to_string(level));
      write(cache + "/type", index == 0 ? "Data" : index == 1 ? "Instruction" : "Unified");
      write(cache + "/size", index == 1 ? "16K" : caches[level - 1].size);
      write(cache + "/shared_cpu_list", caches[level - 1].cpus);
    }
  }

  // Two nodes, numbered 0 and 2, of two L3 groups of two cores. CPU c + 8 is the sibling of c.
  void add_server() const {
    for (int cpu = 0; cpu < 16; ++cpu) {
      const int core = cpu % 8;
      const int first = core / 2 * 2;
      const std::string pair = to_string(core) + ',' + to_string(core + 8);
      const std::string group = to_string(first) + '-' + to_string(first + 1) + ',' +
                                to_string(first + 8) + '-' + to_string(first + 9);
      add_cpu(cpu, pair, {{"48K", pair}, {"1024K", pair}, {"32768K", group}});
    }
    write("sys/devices/system/node/online", "0-2");
    write("sys/devices/system/node/node0/cpulist", "4-7,12-15");
    write("sys/devices/system/node/node1/cpulist", "");  // memory alone
    write("sys/devices/system/node/node2/cpulist", "0-3,8-11");
  }

  Topology read(int cpus) const {
    std::vector<int> all(cpus);
    std::iota(all.begin(), all.end(), 0);
    return read_topology(path(), all);
  }
};

TEST(Topology, FindsL3GroupsNodesAndSiblings) {
  const Tree tree;
  tree.add_server();
  const Topology topology = tree.read(16);
  EXPECT_EQ(topology.domain_of_cpu,
            (std::vector<int>{2, 2, 3, 3, 0, 0, 1, 1, 2, 2, 3, 3, 0, 0, 1, 1}));
  EXPECT_EQ(topology.nodes, (std::vector<int>{0, 2}));
  const Machine& machine = topology.machine;
  EXPECT_EQ(std::tie(machine.cpus, machine.smt_siblings, machine.domains, machine.nodes),
            std::make_tuple(16, 8, 4, 2));
  EXPECT_EQ(std::tie(machine.l1_bytes, machine.l2_bytes, machine.l3_bytes),
            std::make_tuple(48 << 10, 1 << 20, 32 << 20));
}

TEST(Topology, CountsOnlyWhatTheAffinityMaskAllows) {
  const Tree tree;
  tree.add_server();
  const Topology topology = read_topology(tree.path(), {1, 2, 9});
  const Machine& machine = topology.machine;
  EXPECT_EQ(std::tie(machine.cpus, machine.smt_siblings, machine.domains),
            std::make_tuple(3, 1, 2));
  EXPECT_EQ(topology.nodes, std::vector<int>{2});
}

TEST(Topology, SizesCachesForTheSmallerKindOfCore) {
  const Tree tree;
  for (int cpu = 0; cpu < 6; ++cpu) {
    const std::string self = cpu < 2 ? "0-1" : to_string(cpu);
    tree.add_cpu(cpu, self,
                 {{cpu < 2 ? "48K" : "32K", self},
                  {cpu < 2 ? "2048K" : "4096K", cpu < 2 ? self : "2-5"},
                  {"30720K", "0-5"}});
  }
  tree.write("sys/devices/cpu_atom/cpus", "2-5");
  const Machine machine = tree.read(6).machine;
  EXPECT_EQ(std::tie(machine.slow_cpus, machine.l1_bytes, machine.l2_bytes, machine.domains),
            std::make_tuple(4, 32 << 10, 1 << 20, 1));
  EXPECT_EQ(read_topology(tree.path(), {2, 3}).machine.slow_cpus, 0);
}

TEST(Topology, MissingOrAbsurdSizesGetTheDefaults) {
  const Tree tree;
  for (const char* size : {"", "0K", "-5K", "junk", "2000000000K", "99999999999999999999K"}) {
    if (*size != '\0') tree.add_cpu(0, "9-1,x", {{size, "-"}, {size, ""}, {size, "0-2000000000"}});
    const Machine machine = tree.read(2).machine;
    EXPECT_EQ(machine.l1_bytes, Machine{}.l1_bytes) << size;
    EXPECT_EQ(machine.l2_bytes, Machine{}.l2_bytes) << size;
    EXPECT_EQ(std::tie(machine.cpus, machine.domains, machine.nodes), std::make_tuple(2, 1, 1));
  }
}

TEST(Topology, TakesTheLeastCgroup2QuotaOnTheWayUp) {
  const Tree tree;
  tree.write("proc/self/cgroup", "0::/pods/a:b/job");
  tree.write("proc/self/mountinfo", "30 2 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw");
  tree.write("sys/fs/cgroup/pods/a:b/job/cpu.max", "max 100000");
  EXPECT_EQ(tree.read(8).machine.cpus, 8);
  tree.write("sys/fs/cgroup/pods/a:b/cpu.max", "600000 100000");
  tree.write("sys/fs/cgroup/pods/cpu.max", "250000 100000");
  EXPECT_EQ(tree.read(8).machine.cpus, 3);
  EXPECT_EQ(tree.read(2).machine.cpus, 2);
}

TEST(Topology, ReadsACgroup1QuotaInsideAContainer) {
  const Tree tree;
  tree.write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/f00/inner");
  tree.write("proc/self/mountinfo",
             "37 36 0:33 /docker/f00 /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu,cpuacct");
  for (const std::string folder : {"sys/fs/cgroup/cpu", "sys/fs/cgroup/cpu/inner"}) {
    tree.write(folder + "/cpu.cfs_period_us", "100000");
    tree.write(folder + "/cpu.cfs_quota_us", "-1");
  }
  EXPECT_EQ(tree.read(8).machine.cpus, 8);
  tree.write("sys/fs/cgroup/cpu/inner/cpu.cfs_quota_us", "50000");
  EXPECT_EQ(tree.read(8).machine.cpus, 1);
}

TEST(Placement, CutsAtPagesNearEvenShares) {
  const Allocation memory = allocate(size_t{41} << 20, /*huge_pages=*/true);
  const std::byte* data = memory.get() + 64;
  EXPECT_TRUE(node_cuts(data, size_t{40} << 20, 1).empty());
  EXPECT_TRUE(node_cuts(data, 100000, 2).empty());
  for (const size_t size : {size_t{4} << 20, (size_t{40} << 20) + 192}) {
    for (const size_t nodes : {2, 3, 4}) {
      const std::vector<size_t> cuts = node_cuts(data, size, nodes);
      ASSERT_EQ(cuts.size(), nodes + 1);
      EXPECT_LE(cuts.back(), size);
      for (size_t i = 0; i <= nodes; ++i) {
        EXPECT_EQ(reinterpret_cast<uintptr_t>(data + cuts[i]) % 4096, 0);
        EXPECT_NEAR(cuts[i], 1.0 * size * i / nodes, 0.25 * size / nodes);
      }
    }
  }
}

TEST(Placement, TheKernelTakesThePolicy) {
  int policy = -1;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL) != 0 ||
      policy != MPOL_DEFAULT) {
    GTEST_SKIP() << "this process may not set memory policies, or has its own";
  }
  const size_t size = size_t{4} << 20;
  const Allocation memory = allocate(size, /*huge_pages=*/true);
  const int node = host_topology().nodes.at(0);
  place_on_nodes(memory.get(), size, {node, node});
  for (const size_t at : {size_t{0}, size - 1}) {
    ASSERT_EQ(syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, memory.get() + at, MPOL_F_ADDR), 0);
    EXPECT_EQ(policy, MPOL_PREFERRED);
  }
}

TEST(Team, ASmallOneLeavesThePoolItsThreads) {
  const auto ids = [] {
    std::vector<pid_t> ids(6);
    run_team(6, 6, [&](Teammate self) { ids[self.index] = gettid(); });
    return ids;
  };
  const std::vector<pid_t> before = ids();
  std::atomic<int> workers{0};
  Barrier barrier;
  run_team(2, 6, [&](Teammate self) {
    ++workers;
    barrier.wait(self);
    EXPECT_EQ(workers, 2);
  });
  EXPECT_EQ(ids(), before);
}

}  // namespace
}  // namespace woq::test
