! forces POTENTIAL: prints the energy of three atoms, and the force on each.
program forces
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: error_unit
  implicit none

  ! The part of aotload.h that this program uses.
  integer(c_int), parameter :: aotload_int64 = 4, aotload_float64 = 7, aotload_cpu = -1
  interface
    type(c_ptr) function aotload_model_load(path, options, model) bind(c)
      import
      character(c_char), intent(in) :: path(*)
      type(c_ptr), value :: options
      type(c_ptr), intent(out) :: model
    end function
    type(c_ptr) function aotload_tensor_wrap(data, dtype, ndim, shape, strides, device, release, &
                                             context, tensor) bind(c)
      import
      type(c_ptr), value :: data, strides, context
      integer(c_int), value :: dtype, device
      integer(c_size_t), value :: ndim
      integer(c_int64_t), intent(in) :: shape(*)
      type(c_funptr), value :: release
      type(c_ptr), intent(out) :: tensor
    end function
    type(c_ptr) function aotload_model_run(model, inputs, input_count, outputs, output_count, &
                                           stream) bind(c)
      import
      type(c_ptr), value :: model, stream
      type(c_ptr), intent(in) :: inputs(*)
      type(c_ptr), intent(out) :: outputs(*)
      integer(c_size_t), value :: input_count, output_count
    end function
    type(c_ptr) function aotload_tensor_copy_to(tensor, buffer, dtype, count) bind(c)
      import
      type(c_ptr), value :: tensor, buffer
      integer(c_int), value :: dtype
      integer(c_size_t), value :: count
    end function
    type(c_ptr) function aotload_error_message(error) bind(c)
      import
      type(c_ptr), value :: error
    end function
    subroutine aotload_tensor_free(tensor) bind(c)
      import
      type(c_ptr), value :: tensor
    end subroutine
    subroutine aotload_model_free(model) bind(c)
      import
      type(c_ptr), value :: model
    end subroutine
    integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
  end interface

  ! Fortran's (3, atoms) lies in memory as the model's [atoms, 3] does. The model counts from 0.
  real(c_double), target :: positions(3, 3), force(3, 3), energy
  integer(c_int64_t), target :: pairs(2, 6)
  type(c_ptr) :: model, inputs(2), outputs(2)
  character(4096) :: path
  integer :: i

  positions = reshape([0d0, 0d0, 0d0, 1.1d0, 0d0, 0d0, 0.3d0, 1.2d0, 0.4d0], shape(positions))
  pairs = reshape([0, 1, 0, 2, 1, 0, 1, 2, 2, 0, 2, 1], shape(pairs))

  call get_command_argument(1, path)
  call check(aotload_model_load(trim(path)//c_null_char, c_null_ptr, model))
  inputs(1) = wrap(c_loc(positions), aotload_float64, shape(positions, c_int64_t))
  inputs(2) = wrap(c_loc(pairs), aotload_int64, shape(pairs, c_int64_t))
  call check(aotload_model_run(model, inputs, 2_c_size_t, outputs, 2_c_size_t, c_null_ptr))
  call check(aotload_tensor_copy_to(outputs(1), c_loc(energy), aotload_float64, 1_c_size_t))
  call check(aotload_tensor_copy_to(outputs(2), c_loc(force), aotload_float64, 9_c_size_t))
  print '(es25.16)', energy
  print '(3es25.16)', force

  do i = 1, 2
    call aotload_tensor_free(inputs(i))
    call aotload_tensor_free(outputs(i))
  end do
  call aotload_model_free(model)

contains

  type(c_ptr) function wrap(data, dtype, extents)
    type(c_ptr), intent(in) :: data
    integer(c_int), intent(in) :: dtype
    integer(c_int64_t), intent(in) :: extents(2)
    call check(aotload_tensor_wrap(data, dtype, 2_c_size_t, [extents(2), extents(1)], c_null_ptr, &
                                   aotload_cpu, c_null_funptr, c_null_ptr, wrap))
  end function

  subroutine check(error)
    type(c_ptr), intent(in) :: error
    character(c_char), pointer :: message(:)
    if (.not. c_associated(error)) return
    call c_f_pointer(aotload_error_message(error), message, [strlen(aotload_error_message(error))])
    write (error_unit, '(*(a))') 'error: ', message
    stop 1
  end subroutine
end program
