# Writes r_types.rds: a tibble with each of R's column types.
table <- data.frame(
  id = c("007", "NA", NA),
  arm = factor(c("contr\u00f4le", "b", NA), levels = c("contr\u00f4le", "b")),
  wave = c(1L, 2L, NA),
  success = c(TRUE, FALSE, NA),
  spend = c(1.5, NA, 3),
  day = as.Date(c("2024-04-03", "2024-04-13", NA)),
  sent = as.POSIXct(c("2024-04-03 23:30", "2024-04-13 08:00", NA), tz = "America/New_York")
)
class(table) <- c("tbl_df", "tbl", "data.frame")
saveRDS(table, "r_types.rds")
