#!/usr/bin/env bash
# Packs the programs of the build folder $1, with their data and libraries, into bundle.tar.xz there.
set -euo pipefail
shopt -s nullglob

source_folder=$(cd "$(dirname "$0")/.." && pwd)
cd "$1"
limit=$((50 << 20))
# The host has its own C library, and NVIDIA's go with its driver.
host_libraries='^(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util)\.so.*|lib(cu(da|dart|blas|dnn|solver|sparse)|nv|nccl).*)$'

root=bundle/shardwright
rm -rf bundle bundle.tar.xz
mkdir -p "$root/lib"
cp -RL bin share "$source_folder"/{bench,LICENSE} "$root"
# The stand-ins for NVIDIA's libraries stay behind, and so do the programs that need them.
rm -f "$root"/bin/{with-fake-gpus,fake_gpu_test,cudnn_test,cudnn_accepts}
# The bundle has no Python package, so it brings the graphs of the real workloads for GPUs.
mkdir "$root/bench/graphs"
for name in gpt2-hf sft lora; do
  "$source_folder/.venv/bin/python" "$root/bench/real_work.py" $name --save "$root/bench/graphs/$name.graph"
done
find "$root" -name __pycache__ -prune -exec rm -r {} +

for module in lib/*.so*; do cp "$module" "$root/lib"; done
packed=("$root"/bin/* "$root"/lib/*)
ldd "${packed[@]#"$root"/}" | awk '$2 == "=>" && $3 ~ /^\// { print $1, $3 }' | sort -u |
  while read -r name path; do
    [[ $name =~ $host_libraries ]] || cp -L "$path" "$root/lib/$name"
  done

for file in "$root"/bin/* "$root"/lib/*; do
  strip --strip-unneeded "$file"
  before=$(patchelf --print-rpath "$file")
  patchelf --set-rpath "\$ORIGIN/../lib${before:+:$before}" "$file"
done

tar -C bundle --owner=0 --group=0 -c shardwright | xz -T0 >bundle.tar.xz
rm -r bundle
size=$(stat --format=%s bundle.tar.xz)
echo "$1/bundle.tar.xz takes $((size >> 20)) MiB"
if ((size >= limit)); then
  echo "That is over the limit of $((limit >> 20)) MiB." >&2
  exit 1
fi
