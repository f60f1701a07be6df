"""The files by which build tools take the folder of the C as a library. They depend on its name alone."""

import json
import re

_NOTICE = "# Written by Bittrue."
_DESCRIPTION = "A quantized neural network in C, written by Bittrue."


def library_files(stem: str) -> dict[str, str]:
    """By relative path."""
    name = re.sub(r"\W", "_", stem, flags=re.ASCII)
    sources = f'"{stem}.c" "{stem}_test.c"'
    arduino = {"name": name, "version": "1.0.0", "author": "Bittrue", "maintainer": "Bittrue"}
    arduino |= {"sentence": _DESCRIPTION, "paragraph": "", "category": "Data Processing", "url": ""}
    arduino |= {"architectures": "*", "includes": f"{stem}.h"}
    build = {"srcDir": ".", "includeDir": ".", "srcFilter": [f"+<{stem}.c>", f"+<{stem}_test.c>"], "flags": "-O2"}
    platformio = {"name": name, "version": "1.0.0", "description": _DESCRIPTION, "build": build}
    return {
        "CMakeLists.txt": f"""{_NOTICE}
if(ESP_PLATFORM)
    idf_component_register(SRCS {sources} INCLUDE_DIRS .)
elseif(COMMAND zephyr_library_named)
    zephyr_library_named({name})
    zephyr_library_sources({sources})
    zephyr_include_directories(.)
else()
    cmake_minimum_required(VERSION 3.13)
    project({name} C)
    add_library({name} STATIC {sources})
    target_include_directories({name} PUBLIC "${{CMAKE_CURRENT_SOURCE_DIR}}")
    target_compile_features({name} PUBLIC c_std_99)
    # Without optimization the kernels are many times slower, also in a debug build.
    target_compile_options({name} PRIVATE $<$<OR:$<C_COMPILER_ID:GNU>,$<C_COMPILER_ID:Clang>>:-O2>)
endif()
""",
        "library.properties": "".join([f"{_NOTICE}\n", *(f"{key}={value}\n" for key, value in arduino.items())]),
        "library.json": json.dumps(platformio, indent=2) + "\n",
        "zephyr/module.yml": f"{_NOTICE}\nname: {name}\nbuild:\n  cmake: .\n",
    }
