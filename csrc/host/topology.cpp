#include "host/topology.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "base/parallel.h"
#include "base/rounding.h"

namespace woq {
namespace {

constexpr int kMaxCpus = 8192;  // as many as Linux can be built for

using Words = std::vector<std::string>;

Words lines_of(const std::string& path) {
  std::ifstream file(path);
  Words lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

std::string first_line(const std::string& path) {
  const Words lines = lines_of(path);
  return lines.empty() ? "" : lines[0];
}

Words split(const std::string& text, char separator) {
  Words words(1);
  for (const char c : text) {
    if (c == separator) {
      words.emplace_back();
    } else {
      words.back() += c;
    }
  }
  return words;
}

bool contains(const Words& words, const char* word) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

// The number that the text starts with, or -1.
int64_t number_in(const std::string& text) {
  int32_t value = -1;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

// Of a file such as "0-3,8".
std::set<int> list_in(const std::string& path) {
  std::set<int> members;
  for (const std::string& range : split(first_line(path), ',')) {
    const Words ends = split(range, '-');
    const int64_t last = std::min<int64_t>(number_in(ends.back()), kMaxCpus - 1);
    for (int64_t i = number_in(ends[0]); i >= 0 && i <= last; ++i) {
      members.insert(static_cast<int>(i));
    }
  }
  return members;
}

struct Cache {
  int64_t bytes = 0;
  std::set<int> cpus;
};

// The data caches of a CPU, by level.
std::map<int64_t, Cache> caches_in(const std::string& cpu_folder) {
  std::map<int64_t, Cache> caches;
  for (int index = 0;; ++index) {
    const std::string folder = cpu_folder + "/cache/index" + std::to_string(index);
    const int64_t level = number_in(first_line(folder + "/level"));
    if (level < 0) return caches;
    if (first_line(folder + "/type") == "Instruction") continue;
    caches[level] = {number_in(first_line(folder + "/size")) * 1024,
                     list_in(folder + "/shared_cpu_list")};
  }
}

// The least of the sizes that are believable. Hypervisors report zeros, and whole sockets' caches.
class CacheSize {
 public:
  CacheSize(int64_t least_kib, int64_t most_kib) : least_(least_kib << 10), most_(most_kib << 10) {}

  void add(int64_t bytes) {
    if (bytes >= least_ && bytes <= most_ && (bytes_ == 0 || bytes < bytes_)) bytes_ = bytes;
  }

  int64_t value_or(int64_t otherwise) const { return bytes_ != 0 ? bytes_ : otherwise; }

 private:
  int64_t least_;
  int64_t most_;
  int64_t bytes_ = 0;
};

// Intel lists its efficiency cores; elsewhere they have a lower capacity.
std::set<int> slow_cpus(const std::string& root, const std::vector<int>& cpus) {
  std::set<int> slow = list_in(root + "/sys/devices/cpu_atom/cpus");
  constexpr int64_t kSlowCapacity = 768;  // the fastest core has 1024
  for (const int cpu : cpus) {
    const int64_t capacity = number_in(
        first_line(root + "/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/cpu_capacity"));
    if (capacity > 0 && capacity < kSlowCapacity) slow.insert(cpu);
  }
  return slow;
}

std::map<int, int> nodes_by_cpu(const std::string& root) {
  const std::string folder = root + "/sys/devices/system/node/";
  std::map<int, int> nodes;
  for (const int node : list_in(folder + "online")) {
    for (const int cpu : list_in(folder + "node" + std::to_string(node) + "/cpulist")) {
      nodes[cpu] = node;
    }
  }
  return nodes;
}

int64_t quota_in(const std::string& folder, bool version_2) {
  const Words words = version_2 ? split(first_line(folder + "/cpu.max"), ' ')
                                : Words{first_line(folder + "/cpu.cfs_quota_us"),
                                        first_line(folder + "/cpu.cfs_period_us")};
  const int64_t quota = number_in(words[0]);
  const int64_t period = number_in(words.back());
  return words.size() == 2 && quota > 0 && period > 0 ? ceil_div(quota, period) : kMaxCpus;
}

// The least quota from a group up to the top of its mount. In a container that top is a group
// further down, whose path the group's own may or may not start with.
int64_t quota_under(const std::string& mount, const std::string& top, std::string group,
                    bool version_2) {
  if (top != "/" && (group + '/').rfind(top + '/', 0) == 0) group.erase(0, top.size());
  int64_t least = quota_in(mount, version_2);
  for (; group.size() > 1 && group[0] == '/'; group.erase(group.rfind('/'))) {
    least = std::min(least, quota_in(mount + group, version_2));
  }
  return least;
}

int read_quota(const std::string& root) {
  int64_t least = kMaxCpus;
  const Words groups = lines_of(root + "/proc/self/cgroup");
  for (const std::string& line : lines_of(root + "/proc/self/mountinfo")) {
    // id, parent, device, top, mount point, ..., "-", type, source, options
    const Words mount = split(line, ' ');
    if (mount.size() < 10) continue;
    const std::string& type = mount[mount.size() - 3];
    const bool version_2 = type == "cgroup2";
    if (!version_2 && !(type == "cgroup" && contains(split(mount.back(), ','), "cpu"))) continue;
    for (const std::string& group : groups) {
      const Words fields = split(group, ':');  // id, controllers, and a path that may have colons
      if (fields.size() < 3 ||
          !(version_2 ? fields[1].empty() : contains(split(fields[1], ','), "cpu"))) {
        continue;
      }
      const std::string path = group.substr(fields[0].size() + fields[1].size() + 2);
      least = std::min(least, quota_under(root + mount[4], mount[3], path, version_2));
    }
  }
  return least < kMaxCpus ? static_cast<int>(least) : 0;
}

#if defined(__linux__)
void add_affinity_of(pid_t thread, std::set<int>& cpus) {
  cpu_set_t mask[kMaxCpus / CPU_SETSIZE];
  if (sched_getaffinity(thread, sizeof(mask), mask) != 0) return;
  for (int cpu = 0; cpu < kMaxCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask)) cpus.insert(cpu);
  }
}
#endif

}  // namespace

Topology read_topology(const std::string& root, const std::vector<int>& cpus,
                       const Machine& defaults) {
  const std::set<int> slow = slow_cpus(root, cpus);
  std::map<int, int> node_of = nodes_by_cpu(root);
  std::map<int, int> l3_of;  // named by its first CPU
  std::map<std::pair<int, int>, std::vector<int>> domains;
  std::set<int> cores;
  std::set<bool> kinds;
  CacheSize l1(16, 256);
  CacheSize l2(128, 16 << 10);
  CacheSize l3(1 << 10, 2 << 20);
  int slow_count = 0;
  for (const int cpu : cpus) {
    const std::string folder = root + "/sys/devices/system/cpu/cpu" + std::to_string(cpu);
    std::set<int> siblings = list_in(folder + "/topology/thread_siblings_list");
    siblings.insert(cpu);
    cores.insert(*siblings.begin());
    const bool is_slow = slow.count(cpu) != 0;
    slow_count += is_slow ? 1 : 0;
    // One CPU speaks for all of its kind under an L3, which saves thousands of files.
    if (kinds.insert(is_slow).second || l3_of.count(cpu) == 0) {
      std::map<int64_t, Cache> caches = caches_in(folder);
      const size_t cores_per_l2 = std::max<size_t>(caches[2].cpus.size() / siblings.size(), 1);
      l1.add(caches[1].bytes);
      l2.add(caches[2].bytes / static_cast<int64_t>(cores_per_l2));
      l3.add(caches[3].bytes);
      for (const int other : caches[3].cpus) l3_of[other] = *caches[3].cpus.begin();
    }
    domains[{node_of[cpu], l3_of.count(cpu) != 0 ? l3_of[cpu] : -1}].push_back(cpu);
  }

  Topology topology;
  int domain = 0;
  for (const auto& [place, members] : domains) {
    if (topology.nodes.empty() || topology.nodes.back() != place.first) {
      topology.nodes.push_back(place.first);
    }
    for (const int cpu : members) {
      topology.domain_of_cpu.resize(std::max<size_t>(topology.domain_of_cpu.size(), cpu + 1));
      topology.domain_of_cpu[cpu] = domain;
    }
    ++domain;
  }
  topology.allowed_cpus = std::max(static_cast<int>(cpus.size()), 1);
  topology.quota = read_quota(root);

  Machine& machine = topology.machine = defaults;
  machine.l1_bytes = l1.value_or(defaults.l1_bytes);
  machine.l2_bytes = l2.value_or(defaults.l2_bytes);
  machine.l3_bytes = l3.value_or(defaults.l3_bytes);
  machine.cpus = std::min(topology.allowed_cpus, topology.quota != 0 ? topology.quota : kMaxCpus);
  // The OS gives threads cores of their own, and fast ones, for as long as it can.
  machine.smt_siblings = std::max(machine.cpus - std::max(static_cast<int>(cores.size()), 1), 0);
  machine.slow_cpus = slow_count < topology.allowed_cpus ? std::min(slow_count, machine.cpus) : 0;
  machine.domains = std::max(domain, 1);
  machine.nodes = std::max(static_cast<int>(topology.nodes.size()), 1);
  return topology;
}

std::vector<int> allowed_cpus() {
  std::set<int> cpus;
#if defined(__linux__)
  add_affinity_of(0, cpus);
  add_affinity_of(getpid(), cpus);
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> members(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, members.data());
    cpus.insert(members.begin(), members.end());
  }
  // Some servers pin each of OpenMP's threads, so that no one mask tells what the team may use.
  const int threads = usable_threads(0);
  if (static_cast<int>(cpus.size()) < std::min<int64_t>(threads, sysconf(_SC_NPROCESSORS_ONLN))) {
    std::vector<std::set<int>> masks(threads);
    run_team(threads, threads, [&](Teammate self) { add_affinity_of(0, masks[self.index]); });
    for (const std::set<int>& mask : masks) cpus.insert(mask.begin(), mask.end());
  }
#endif
  if (!cpus.empty()) return {cpus.begin(), cpus.end()};
  std::vector<int> all(omp_get_num_procs());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

int current_domain([[maybe_unused]] const Topology& topology) {
#if defined(__linux__)
  const auto cpu = static_cast<size_t>(sched_getcpu());
  if (cpu < topology.domain_of_cpu.size()) return topology.domain_of_cpu[cpu];
#endif
  return 0;
}

}  // namespace woq
