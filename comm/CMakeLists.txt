find_package(MPI REQUIRED COMPONENTS C)

shardwright_library(comm SOURCES *.cc nccl/absent.cc USES shardwright_core)
target_link_libraries(shardwright_comm PRIVATE MPI::MPI_C)
target_compile_definitions(shardwright_comm PRIVATE OMPI_SKIP_MPICXX)
