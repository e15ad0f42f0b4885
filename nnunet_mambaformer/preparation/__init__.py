"""From scanner output to the network's input: DICOM, rigid registration, skull stripping and resampling."""
