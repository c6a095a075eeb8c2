// Makes a CPU build of PyTorch believe that it has one CUDA device. Nothing runs on it: its tensors are
// handled in Python. But indexing and the autograd engine ask C++ for a device guard and for CUDA's hooks.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

Device only_device() { return Device(c10::DeviceType::CUDA, 0); }
Stream only_stream() { return Stream(Stream::DEFAULT, only_device()); }

class AlwaysReadyHooks final : public at::CUDAHooksInterface {
 public:
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

// With one device and one stream, there is never anything to switch to or to wait for.
class OneDeviceGuard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return only_device().type(); }
  DeviceIndex deviceCount() const noexcept override { return 1; }

  Device getDevice() const override { return only_device(); }
  Device exchangeDevice(Device) const override { return only_device(); }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return only_stream(); }
  Stream getDefaultStream(Device) const override { return only_stream(); }
  Stream exchangeStream(Stream) const override { return only_stream(); }

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

}  // namespace

extern "C" void add_device() {
  // PyTorch has made its hooks already and has no setter, so they are rebuilt in place.
  auto& hooks = const_cast<at::CUDAHooksInterface&>(at::detail::getCUDAHooks());
  new (&hooks) AlwaysReadyHooks();
  c10::impl::DeviceGuardImplRegistrar registrar(only_device().type(), new OneDeviceGuard());
}
