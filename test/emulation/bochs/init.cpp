// The guest's first process: runs the jobs that image.py left in /jobs, then stops the emulator.
// Job i is the executable /jobs/i/program with the NUL-terminated strings in arguments and
// environment beside it. What it prints goes to Bochs's standard output, between two marks.
#include <sys/io.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <string_view>
#include <vector>

namespace {

constexpr unsigned short kOutputPort = 0xe9;
constexpr unsigned short kPowerPort = 0x8900;

void send(unsigned short port, std::string_view text) {
  for (const char c : text) outb(c, port);
}

// A list for execve(). It is never freed: the process is about to be replaced.
std::vector<char*> read_strings(const std::string& path) {
  std::vector<char*> strings;
  FILE* file = std::fopen(path.c_str(), "rb");
  while (file != nullptr) {
    char* text = nullptr;
    size_t capacity = 0;
    if (getdelim(&text, &capacity, '\0', file) < 0) {
      std::fclose(file);
      break;
    }
    strings.push_back(text);
  }
  strings.push_back(nullptr);
  return strings;
}

// Returns the exit status, or minus the signal that ended the job.
int run(const std::string& job) {
  constexpr int kNotStarted = 127;
  int ends[2];
  if (pipe(ends) != 0) return kNotStarted;
  const pid_t child = fork();
  if (child == 0) {
    dup2(ends[1], STDOUT_FILENO);
    dup2(ends[1], STDERR_FILENO);
    execve((job + "/program").c_str(), read_strings(job + "/arguments").data(),
           read_strings(job + "/environment").data());
    std::perror("cannot start the program (is it linked statically?)");
    _exit(kNotStarted);
  }
  close(ends[1]);
  char buffer[4096];
  for (ssize_t size = 0; (size = read(ends[0], buffer, sizeof buffer)) > 0;) {
    send(kOutputPort, {buffer, static_cast<size_t>(size)});
  }
  close(ends[0]);
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child) return kNotStarted;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

}  // namespace

int main() {
  if (ioperm(kOutputPort, 1, 1) != 0 || ioperm(kPowerPort, 1, 1) != 0 ||
      mount("proc", "/proc", "proc", 0, nullptr) != 0 ||
      mount("sysfs", "/sys", "sysfs", 0, nullptr) != 0 ||
      mount("devtmpfs", "/dev", "devtmpfs", 0, nullptr) != 0) {
    std::perror("init");
    return 1;
  }
  for (int i = 0;; ++i) {
    const std::string job = "/jobs/" + std::to_string(i);
    if (access(job.c_str(), F_OK) != 0) break;
    send(kOutputPort, "\036begin\036");
    const int status = run(job);
    send(kOutputPort, "\036end " + std::to_string(status) + "\036");
  }
  send(kPowerPort, "Shutdown");
  return 0;
}
