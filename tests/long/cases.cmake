# Chooses the GoogleTest cases that `make test` leaves to `make test-long`, and labels them `long`.
# ctest reads it once for each test program, with `program`, its `tests` and `kernel_cache` set.

# Each is a regular expression for the broad sweeps of an area that quicker tests cover too.
set(long_cases
  "^Assign\\.RandomPrograms"
  "^CpuAttention\\.ManyRandomDescriptions"
  "^DividedWork\\.(Context|MemoryFalls|Sequence)"
  "^Job\\.StagesThatBothSendFirstFinish"
  "^Mpi\\.SendsMoreBytesThanAnIntCounts"
  "^Nvrtc\\.CompilesEveryOp$"
  "^OpsAgainstPyTorch/Family\\.CompiledInFloat64/"
  "^PresetKernels\\.Gpt2At124M/Interpreter"
  "^Reshard\\.EveryPairOnTwoByTwoByTwo"
  "^Search\\.FindsTheOptimumOfASmallGraph"
  "^(Workers|Zero|Kinds)/.*\\.MatchesOneDevice/")

# These stay in `make test`. Between them they have every kind of parallelism on worker processes.
set(exceptions
  "/gpt2_mini_tp2_sp1_cp2_pp2_virtual2_zero3_micro_recompute$"
  "/llama_mini_dp2_tp2_zero2$"
  "/llama_mini_pp3_schedulezero_bubble_micro_recompute$"
  "/moe_mini_ep4$")

# `make test` runs only so many of the seeds of these property tests, as Property.NAME.FirstSeeds.
set(first_seeds
  EveryElementTypeGivesExactlyWhatOneDeviceDoes=200
  EveryKindOfParallelismCombinesWithTheOthers=8
  MixedPrecisionPlansForBothDevicesAndStaysNearFloat64=30
  RandomGraphsWithRandomMarksMatchOneDevice=150
  RecomputeGivesTheSameBits=40
  ReplicasStayIdenticalOnDevicesThatRoundDifferently=50
  SoDoThePlansThatTheSearchPicksUnderRandomMemoryLimits=3
  SoDoTheirPlansForGpus=60
  SoDoTheyAtEachLevelOfZero=80
  SoDoTheyUnderEachSchedule=60)

foreach(test ${tests})
  set(is_long 0)
  foreach(pattern ${long_cases})
    if(test MATCHES "${pattern}")
      set(is_long 1)
    endif()
  endforeach()
  foreach(pattern ${exceptions})
    if(test MATCHES "${pattern}")
      set(is_long 0)
    endif()
  endforeach()
  if(test MATCHES "^Property\\.(.*)")
    if(";${first_seeds}" MATCHES ";${CMAKE_MATCH_1}=([0-9]+)")
      set(is_long 1)
      add_test(${test}.FirstSeeds "${program}" --gtest_filter=${test})
      set_tests_properties(${test}.FirstSeeds PROPERTIES
        ENVIRONMENT "SHARDWRIGHT_CASES=${CMAKE_MATCH_1};SHARDWRIGHT_CACHE=${kernel_cache}")
    endif()
  endif()
  if(is_long)
    set_tests_properties(${test} PROPERTIES LABELS long)
  endif()
endforeach()
