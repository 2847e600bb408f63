# Finds MPI, and an HDF5 that was built for it. With any other, the program would fail only once a job runs.
find_package(MPI 3 REQUIRED COMPONENTS C)
set(HDF5_PREFER_PARALLEL ON)
find_package(HDF5 1.10.7 REQUIRED COMPONENTS C)

include(CheckSymbolExists)
include(CMakePushCheckState)
cmake_push_check_state(RESET)
set(CMAKE_REQUIRED_LIBRARIES MPI::MPI_C)
set(CMAKE_REQUIRED_QUIET ON)
check_symbol_exists(OPEN_MPI mpi.h QDIST_HAS_OPEN_MPI)
cmake_pop_check_state()

set(mpi_family "MPICH or one of its kin")
set(hdf5_package libhdf5-mpich-dev)
if(QDIST_HAS_OPEN_MPI)
  set(mpi_family "Open MPI")
  set(hdf5_package libhdf5-openmpi-dev)
endif()
set(hdf5_libraries ${HDF5_C_LIBRARIES})
list(FILTER hdf5_libraries INCLUDE REGEX "/libhdf5[^/]*$")
string(CONCAT remedy "Install ${hdf5_package}, or load the parallel HDF5 module of this MPI. Among several, choose "
  "with -DHDF5_C_COMPILER_EXECUTABLE=PATH/h5pcc and -DMPI_C_COMPILER=PATH/mpicc. Then configure again in an "
  "empty build folder.")

if(NOT HDF5_IS_PARALLEL)
  message(FATAL_ERROR "This HDF5 (${hdf5_libraries}) was built without MPI. ${remedy}")
endif()

# Open MPI's constants are addresses of its objects, so their names are in whatever was compiled for it.
foreach(library ${hdf5_libraries})
  file(STRINGS ${library} open_mpi_symbol REGEX "^ompi_mpi_" LIMIT_COUNT 1)
  if((QDIST_HAS_OPEN_MPI AND NOT open_mpi_symbol) OR (open_mpi_symbol AND NOT QDIST_HAS_OPEN_MPI))
    message(FATAL_ERROR "This HDF5 (${library}) was built for another MPI than ${MPI_C_COMPILER}, which is "
                        "${mpi_family}. ${remedy}")
  endif()
endforeach()

add_library(qd_hdf5_library INTERFACE)
target_include_directories(qd_hdf5_library SYSTEM INTERFACE ${HDF5_C_INCLUDE_DIRS})
target_link_libraries(qd_hdf5_library INTERFACE ${HDF5_C_LIBRARIES} MPI::MPI_C)
