"""Read DICOM studies as cases, and write label maps as DICOM SEG. pydicom is imported on first use."""
