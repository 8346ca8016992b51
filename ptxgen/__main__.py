from ptxgen.cli import main

main()
