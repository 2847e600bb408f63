/* One row a target. scripts/fuzz.sh reads the names, and seeds.py gives each its first inputs. */
TARGET(safetensors, fuzz_checkpoint)
TARGET(archive, fuzz_checkpoint)
TARGET(numpy, fuzz_checkpoint)
TARGET(pickle, fuzz_pickle)
TARGET(torch, fuzz_checkpoint)
TARGET(distributed, fuzz_checkpoint)
TARGET(tar, fuzz_tar)
TARGET(recipe, fuzz_recipe)
