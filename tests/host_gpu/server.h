// Takes launches on standard input, and answers with the buffers afterwards. Each buffer gets an allocation of exactly
// its size, and each argument must have its parameter's type.

#include <iostream>
#include <map>
#include <string>
#include <tuple>
#include <vector>

template <class T> const char* NAME;
template <> const char* NAME<float> = "float32";
template <> const char* NAME<double> = "float64";
template <> const char* NAME<int> = "int32";
template <> const char* NAME<i64> = "int64";
template <> const char* NAME<u8> = "uint8";
template <> const char* NAME<bf16> = "bfloat16";
template <> const char* NAME<fp16> = "float16";

struct Buffer { char *allocation, *data; size_t bytes; bool is_output; };
std::vector<Buffer> buffers;

// A line of "type bytes misalignment", then the bytes.
template <class T>
T read_argument() {
    using Value = std::remove_const_t<std::remove_pointer_t<T>>;
    std::string type;
    size_t bytes, misalignment;
    (std::cin >> type >> bytes >> misalignment).get();
    if (type == "null" && std::is_pointer_v<T>) return T();
    if (type != std::string(NAME<Value>) + (std::is_pointer_v<T> ? "*" : "")) fail(("wrong argument: " + type).c_str());
    if constexpr (std::is_pointer_v<T>) {
        char* allocation = (char*)malloc(bytes + misalignment);
        buffers.push_back({allocation, allocation + misalignment, bytes, std::is_same_v<T, Value*>});
        std::cin.read(buffers.back().data, bytes);
        return (T)buffers.back().data;
    } else {
        T value;
        std::cin.read((char*)&value, sizeof value);
        return value;
    }
}

template <class... Parameters>
std::function<void()> launcher(void (*kernel)(Parameters...)) {
    return [kernel] {
        unsigned grid, block, count;
        std::cin >> grid >> block >> count;
        if (!grid || block != BLOCK || count != sizeof...(Parameters)) fail("wrong grid, block or number of arguments");
        std::tuple<Parameters...> arguments{read_argument<Parameters>()...};
        fibres::kernel = [&] { std::apply(kernel, arguments); };
        fibres::run(grid);
        for (auto& buffer : buffers) {
            std::cout.put(buffer.is_output).write(buffer.data, buffer.is_output * buffer.bytes);
            free(buffer.allocation);
        }
        buffers.clear();
        std::cout.flush();
    };
}

void serve(const std::map<std::string, std::function<void()>>& kernels) {
    std::ios::sync_with_stdio(false);
    for (unsigned thread = 0; thread < fibres::THREADS; thread++) fibres::start(thread);
    for (std::string name; std::getline(std::cin, name);) {
        if (!kernels.count(name)) fail(("not among the listed variants: " + name).c_str());
        kernels.at(name)();
    }
}
