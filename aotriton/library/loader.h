// Opens the plug-in, and decides whether the libaotriton behind it can be trusted.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <string>

#include "plugin/interface.h"

namespace te_rocm::libaotriton {

class Library {
 public:
  // That of NVTE_AOTRITON_PLUGIN, or else of the installed plug-in. Null if none was ever built.
  static const Library* find();

  explicit Library(const std::filesystem::path& plugin_file) { fault_ = open(plugin_file); }

  // Why it cannot be used, at all or on that GPU; empty if it can.
  const std::string& fault_on(int device) const;

  // The rest is for one without a fault.
  const Plugin& plugin() const { return *plugin_; }
  std::string release() const;
  // From 0.12 on it takes the starts of sequences apart from their lengths, and two head sizes.
  bool is_after_0_11() const { return plugin_->forward_version > 1; }

 private:
  std::string open(const std::filesystem::path& plugin_file);
  std::string check(int device) const;

  const Plugin* plugin_ = nullptr;
  std::filesystem::path file_;
  std::string fault_;
  mutable std::mutex mutex_;
  mutable std::map<int, std::string> faults_by_device_;
};

}  // namespace te_rocm::libaotriton
