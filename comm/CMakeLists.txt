find_package(MPI REQUIRED COMPONENTS C)

shardwright_library(comm SOURCES *.cc USES shardwright_core ${CMAKE_DL_LIBS})
target_link_libraries(shardwright_comm PRIVATE MPI::MPI_C)
target_compile_definitions(shardwright_comm PRIVATE OMPI_SKIP_MPICXX)

if(SHARDWRIGHT_HAS_CUDA)
  target_sources(shardwright_comm PRIVATE nccl/load.cc)
  shardwright_module(nccl SOURCES nccl/communicator.cc nccl/session.cc
    USES shardwright_comm nvidia::nccl)
else()
  target_sources(shardwright_comm PRIVATE nccl/absent.cc)
endif()
